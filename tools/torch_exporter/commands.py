"""What each command of the command line does with its options."""

import argparse
import functools
import importlib
import json
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import Manifest
from torch_artifacts.testing.cases import CaseFile
from torch_exporter import backends
from torch_exporter import bundle as bundling
from torch_exporter.capture.files import Weights, read_signature
from torch_exporter.interfaces import cc_header, py_module
from torch_exporter.model import sources
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel
from torch_exporter.narrowing import narrow
from torch_exporter.references import files as reference_files
from torch_exporter.references import samples
from torch_exporter.validation import cases as validation
from torch_exporter.validation import checking

# The commands that handle no graph would spend half of their time on these.
_TRACING = "torch_exporter.capture.warming"
_SLOW_IMPORTS = {
    "capture": [_TRACING, "torch_exporter.capture.capture"],
    "compile": [_TRACING, "torch_exporter.capture.graph_json", "{backend}.compiling"],
    "link": ["{backend}.linking"],
    "validation-cases": ["torch._dynamo"],  # A TorchDispatchMode imports it.
    "script": ["torch_exporter.torchscript.building"],
}


def warm_up(options: argparse.Namespace) -> None:
    for name in _SLOW_IMPORTS.get(options.command, ()):
        module = importlib.import_module(name.format_map(vars(options)))
        if hasattr(module, "warm_up"):
            module.warm_up()


def _model(options: argparse.Namespace) -> UserModel:
    spec = _stage(options)
    return UserModel(spec, options.root)


def _stage(options: argparse.Namespace) -> ModelSpec:
    """Lays the model's files out under `options.root`, and returns its spec."""
    spec = ModelSpec.read(options.model)
    if options.files:
        options.root = sources.stage(options.files, options.scratch / "sources")
        _move_to(options.root / spec.main.partition("/")[0], options)
    options.root = Path(os.path.abspath(options.root))
    return spec


def _move_to(folder: Path, options: argparse.Namespace) -> None:
    """A worker starts among all of the workspace's files. The model must see only its own."""

    def absolute(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(absolute, value))
        return value.absolute() if isinstance(value, Path) else value

    vars(options).update({name: absolute(value) for name, value in vars(options).items()})
    os.chdir(folder)


def capture(options: argparse.Namespace) -> None:
    from torch_exporter.capture import capture as capturing

    capturing.capture(_model(options)).write(options.graph, options.weights, options.signature)


def references(options: argparse.Namespace) -> None:
    signature = read_signature(options.signature)
    reference_files.to_store(_model(options), signature).write(options.output)


def cases(options: argparse.Namespace) -> None:
    signature = read_signature(options.signature)
    narrowed = narrow(signature, options.dims, options.methods)
    reference_files.to_test(_model(options), signature, narrowed, options.references).write(
        options.output
    )


def examples(options: argparse.Namespace) -> None:
    signature = read_signature(options.signature)
    narrowed = narrow(signature, options.dims, options.methods)
    samples.examples(_model(options), signature, narrowed).write(options.output)


def calibration(options: argparse.Namespace) -> None:
    samples.calibration(_model(options), read_signature(options.signature)).write(options.output)


def validation_cases(options: argparse.Namespace) -> None:
    signature = read_signature(options.signature)
    narrowed = narrow(signature, options.dims, options.methods)
    validation.make(_model(options), signature, narrowed, options.narrowed_to).write(options.output)


def _request(options: argparse.Namespace) -> Callable[..., backends.CompileRequest]:
    """With the rule's attributes filled in."""
    return functools.partial(
        backends.CompileRequest,
        code=options.scratch,
        debug_files=options.scratch,
        scratch=options.scratch,
        cache=options.cache,
        cpu=options.cpu,
        cuda_archs=options.cuda_archs and sorted(set(options.cuda_archs)),
        compiler=os.path.abspath(shutil.which(options.compiler) or options.compiler),
        settings=options.settings,
        options=options.options,
        extra_inputs=dict(options.extra_input),
    )


def compile(options: argparse.Namespace) -> None:
    from torch_exporter.capture import graph_json

    signature = read_signature(options.signature)
    # First, since its code may define operators that the graph uses.
    model = _model(options) if options.model else None
    request = _request(options)(
        graph=graph_json.loads(options.graph.read_text(), with_model=bool(model)),
        signature=narrow(signature, options.dims, options.methods),
        model_signature=signature,
        code=options.code,
        debug_files=options.debug_files or options.scratch / "debug",
        extra_outputs=dict(options.extra_output),
        weights=Weights(options.weights) if options.weights else None,
        examples=CaseFile.read(options.examples).cases if options.examples else (),
        calibration=CaseFile.read(options.calibration).cases if options.calibration else (),
        model=model,
    )
    backends.compile(options.backend, request)


def link(options: argparse.Namespace) -> None:
    weights = Weights(options.weights)
    backends.link(options.backend, options.code, weights, options.outputs, options.manifest)


def validate(options: argparse.Namespace) -> None:
    if options.model:
        spec = _stage(options)
        sys.path += [str(options.root / each) for each in options.imports]
        sources.make_importable(spec, options.root)
    try:
        checking.validate(options.manifest, options.cases, options.debug_command, options.scratch)
    except LoadError:
        options.say(f"{options.label} is not validated, since this machine's CPU cannot run it.")
    options.output.touch()


def debug(options: argparse.Namespace) -> None:
    from torch_exporter.debugging.investigation import Investigation
    from torch_exporter.debugging.subject import Setup
    from torch_exporter.debugging.workshop import Workshop

    workshop = Workshop(options.backend, options.suffixes, options.scratch)
    tolerances = {name: getattr(options, name) for name in ("atol", "min_cosine", "rtol")}
    output = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), options.output)
    setup = Setup(workshop, _request(options), tolerances)
    investigation = Investigation(setup, options.rule, options.attributes, output, options.say)
    model, narrowing = _model(options), (options.dims, options.methods)
    investigation.run(model, options.root, narrowing, options.references, options.case)


def script(options: argparse.Namespace) -> None:
    from torch_exporter.torchscript import building

    model = _model(options)
    manifests = dict(options.artifact)
    manifest = building.build(model, manifests, options.mode, options.output)
    manifest.write(options.manifest)
    # With the precision, for the test of the eager model.
    signature = manifest.signature.to_json() | {"precision": manifest.precision}
    options.signature.write_text(json.dumps(signature))


def interface(options: argparse.Namespace) -> None:
    signature = Manifest.read(options.manifest).signature
    if options.cpp_class:
        text = cc_header.header(signature, options.cpp_class, options.place)
    else:
        text = py_module.module(signature, options.place)
    options.output.write_text(text, encoding="utf-8")


def bundle(options: argparse.Namespace) -> None:
    bundling.write(options.output, dict(json.loads(os.fsdecode(options.contents.read_bytes()))))
