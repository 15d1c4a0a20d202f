"""The TorchScriptCompile action: converts the module, saves it and compares it with eager."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.backends.torchscript import ScriptSession
from torch_artifacts.manifest import File, Manifest, sha256_of
from torch_artifacts.signature import PRECISIONS, MethodSignature, Signature
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import replay
from torch_exporter import hardware, torchscript_files
from torch_exporter.capture.input_shapes import spec_of
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model import random_weights
from torch_exporter.model.user_model import UserModel
from torch_exporter.packaging.torchscript import converting, signatures, wrappers
from torch_exporter.packaging.torchscript.handles import Handle
from torch_exporter.references import files as references


def build(model: UserModel, paths: Mapping[str, Path], mode: str, output: Path) -> Manifest:
    """Writes the file and returns its manifest. `paths` has the manifests by factory keyword."""
    inner = {name: Manifest.read(path) for name, path in paths.items()}
    locations = _submodule_paths(model)
    random_weights.reject(model, random_weights.find(model), None)
    inner_state = [
        dataclasses.replace(spec, name=f"{locations[name]}.{spec.name}")
        for name, each in inner.items()
        for spec in each.signature.state
    ]
    submodules = {}
    for name, each in inner.items():
        handle = torch.jit.script(Handle(paths[name], each, model.submodels[name]).eval())
        submodules[name] = wrappers.wrapper(each.signature, handle)
    module = model.with_submodules(submodules)
    buffers = [spec_of(name, each, tuple(each.shape)) for name, each in module.named_buffers()]
    signature, dtypes = signatures.infer(model, [*inner_state, *buffers])

    if mode == "script":
        script = converting.scripted(module, signature)
    else:
        script = converting.traced(module, model, signature)
    changes_buffers = converting.changes_its_buffers(script, signature)
    torchscript_files.save(script, output)

    # Each artifact chooses among its own CPU levels when it is loaded.
    targets = (dataclasses.replace(each.target, variants={}) for each in inner.values())
    on_cpu = [each for each in targets if each.device == "cpu"]
    dtypes |= {each.precision for each in inner.values()}
    manifest = Manifest(
        backend="torchscript",
        versions={"torch": str(torch.__version__)},
        # It needs what the most demanding of its artifacts does.
        target=max([hardware.cpu_target(None), *on_cpu], key=lambda each: len(each.cpu_features)),
        precision=next((name for name in PRECISIONS if name in dtypes), "float32"),
        quantize=min((each.quantize for each in inner.values() if each.quantize), default=None),
        weights=model.weights_source() | {"sha256": sha256_of(output)},
        files=(File.of(output.parent, output.name, "code"),),
        signature=signature,
        stock_loader={
            name: f"import torch_artifacts.torchscript; torch.jit.load(path).{name}(...)"
            for name in signature.methods
        },
        details={
            "artifacts": {
                name: {"backend": each.backend, "target": dataclasses.asdict(each.target)}
                for name, each in inner.items()
            },
            "buffers": [spec.name for spec in buffers],
            "handles": [f"{place}.{wrappers.HANDLE}" for place in locations.values()],
            "methods": {name: _pytrees(script, each) for name, each in signature.methods.items()},
        },
    )
    # The check treats every buffer as state, which reveals any update that a trace has lost.
    _check_against_eager(model, script, manifest, mode)
    state = signature.state if changes_buffers else tuple(inner_state)
    names = tuple(spec.name for spec in state)
    methods = {name: dataclasses.replace(x, state=names) for name, x in signature.methods.items()}
    signature = Signature(signature.dims, state, methods)
    details = {**manifest.details, **({} if changes_buffers else {"buffers": []})}
    return dataclasses.replace(manifest, signature=signature, details=details)


def _submodule_paths(model: UserModel) -> dict[str, str]:
    """Returns the path of the submodule that holds each artifact."""
    paths = {id(module): path for path, module in model.module.named_modules()}
    for name, each in model.submodels.items():
        if not paths.get(id(each.module)):
            raise ExportError(f"`factory` must keep '{name}' as a submodule, as `self.{name}`.")
    return {name: paths[id(each.module)] for name, each in model.submodels.items()}


def _pytrees(script: Any, method: MethodSignature) -> dict[str, Any]:
    """Returns the pytree structure of the method's parameters and result, for the manifest."""
    pairs = zip(converting.parameter_names(script, method), method.parameters, strict=True)
    parameters = [{"name": name, "nest": each.tree.to_json()} for name, each in pairs]
    return {"parameters": parameters, "result": method.result.to_json()}


def _check_against_eager(model: UserModel, script: Any, manifest: Manifest, mode: str) -> None:
    """Raises ExportError if the TorchScript differs from eager. Neither runs compiled code."""
    signature, session = manifest.signature, ScriptSession(manifest, script, None)

    def call(method: MethodSignature, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        given = [each.clone() for each in map(in_layout, method.inputs, inputs)]
        outputs = session.run(method.name, given)
        for spec, each in zip(method.inputs, given, strict=True):
            if each._version:
                raise ExportError(f"'{method.name}' changes its input '{spec.name}'. Clone it.")
        return outputs

    session.reset()
    for case in references.cases_for_tests(model, signature, signature, None).cases:
        with while_doing(f"running the TorchScript on case '{case.name}'"):
            session.reset()
            failures = replay(case, signature, call, Tolerances(manifest.precision))
        if failures:
            advice = 'A trace keeps sizes and loses assignments. Use `mode = "script"`.'
            lines = ["the TorchScript differs from eager PyTorch:", failures[0]]
            raise ExportError("\n".join(lines + [advice] * (mode == "trace")))
