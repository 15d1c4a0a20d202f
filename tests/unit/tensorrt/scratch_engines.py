"""Builds TensorRT artifacts in the test's process, and runs them with simulated engines."""

import dataclasses
import functools
from pathlib import Path
from unittest import mock

import torch
from scratch_artifacts import Built

from torch_artifacts.backends import LoadRequest, libtorch_gpu, tensorrt
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import replay
from torch_exporter.backends.tensorrt import compiling, engines, scripting
from torch_exporter.hardware import cpu_target

SPLIT = {"require_full_compilation": False, "min_block_size": 1}


def example(name):
    return "\n" + Path(f"models/{name}.py").read_text()


def build(folder, source, *, archs=(86,), options=None, settings=None, **fields):
    folder.mkdir(exist_ok=True)
    request = {"cuda_archs": list(archs), "settings": settings or {}, "options": options or {}}
    suffix = ".engine" if request["settings"].get("require_full_compilation", True) else ".pt"
    outputs = [f"model{suffix}", "model.state.safetensors"]
    return keeping_lowered(
        lambda: Built(folder, source, "tensorrt", outputs, request=request, **{"seed": 0} | fields)
    )


def keeping_lowered(make):
    """Returns the `Built` that `make` returns, with the methods that its engines were made of."""
    lower, results = compiling.lower, []

    def spy(*arguments):
        results.append(lower(*arguments))
        return results[-1]

    with mock.patch.object(compiling, "lower", spy):
        built = make()
    built.lowered = results[-1]
    return built


def engines_of(built, method="forward"):
    return built.manifest.details["methods"][method]["engines"]


def _as_engine(part):
    """Returns a module that runs an engine's source graph, and is as strict about its inputs."""
    example_inputs, _ = engines.example_values(part)

    def run(inputs):
        assert all(each.storage_offset() == 0 for each in inputs)
        arguments = [
            each.contiguous() if isinstance(example, torch.Tensor) else int(each)
            for each, example in zip(inputs, example_inputs, strict=True)
        ]
        results = map(torch.as_tensor, torch.utils._pytree.tree_leaves(part(*arguments)))
        return [each.clone(memory_format=torch.contiguous_format) for each in results]

    class Engine(torch.nn.Module):
        @torch.jit.ignore
        def forward(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            return run(inputs)

    return Engine()


@functools.cache
def _simulated_methods(built):
    """Returns each method lowered, split and scripted as in the artifact."""
    functions = {}
    for name, each in built.lowered.items():
        if each.engine_names:
            parts = {x: _as_engine(each.module.get_submodule(x)) for x in each.engine_names}
            method = scripting.method_module(each.module, parts, each.flags_bad_index)
            script = scripting.script([method])
            functions[name] = tensorrt.scripted(script.method0)
        else:
            functions[name] = _as_engine(each.module).forward
    return functions


def failures_on_cpu(built, cases=None):
    """Replays the cases on the simulated methods, with the runtime's own handling of state."""
    manifest, functions = built.manifest, _simulated_methods(built)
    compiled = manifest.signature.with_variants_as_methods()
    on_cpu = dataclasses.replace(manifest, target=cpu_target(None), signature=compiled)
    session = libtorch_gpu.Program(LoadRequest(on_cpu, built.folder), functions).new_session()

    def call(method, inputs):
        arguments = [each.clone() for each in map(in_layout, method.inputs, inputs)]
        outputs = session.run(method.code_for([x.shape for x in arguments]), arguments)
        results = [each.clone() for each in outputs]
        for each in outputs:
            each.zero_()  # The caller owns the outputs, so this must not affect later calls.
        return results

    lines = []
    for case in (cases or built.cases()).cases:
        session.reset()
        with torch.no_grad():
            lines += replay(case, manifest.signature, call, Tolerances(manifest.precision))
    return lines
