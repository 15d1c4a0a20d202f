"""Builds TVM modules in the test's own process, and compares them with eager PyTorch.

With ON_SIMULATED_GPU=1, the comparisons compile for CUDA and run on a simulated GPU.
"""

import contextlib
import copy
import dataclasses
import os
import shutil
from unittest import mock

import pytest
import simulation
from scratch_artifacts import Built, compiler
from scratch_models import with_expressions
from tvm import tirx

from torch_artifacts.manifest import Manifest
from torch_exporter import backends
from torch_exporter.backends.tvm import compiling
from torch_exporter.capture.files import Weights
from torch_exporter.hardware import runnable_levels
from torch_kernels.cpu import int8_matmul
from torch_kernels.cpu.target import CpuTarget

COMPILER = compiler()
ON_GPU = bool(os.environ.get("ON_SIMULATED_GPU"))
CUDA_ARCHS = [86] if ON_GPU else None
cpu_only = pytest.mark.skipif(ON_GPU, reason="it tests CPU code, or calls the module from Python")
on_each_vector_width = pytest.mark.parametrize(
    "cpu", ["x86-64-v3", *(pytest.param(f"x86-64-v{n}", marks=cpu_only) for n in (2, 4))]
)

IMAGES = {"x": "torch.randn(batch, 6, height, 11)"}
IMAGE_DIMS = {"batch": (1, 2, 5), "height": (7, 9, 20)}
MATRICES = {
    "x": "torch.randn(rows, columns)",
    "n": "torch.randint(-9, 9, (rows, columns))",
    "at": "torch.randint(columns, (rows, 4))",
}
# Neither is a multiple of a vector at its typical size, and both reach 1.
MATRIX_DIMS = {"rows": (1, 3, 9), "columns": (1, 19, 70)}

_BACKEND = "torch_exporter.backends.tvm"
_OUTPUTS = ["model.so", "model.weights.safetensors"]
_FIRST_BUILDS = {}


def build(folder, source, *, cpu="x86-64-v3", request=None, **fields):
    """Captures, compiles and links a model. `request` has fields of the CompileRequest."""
    folder.mkdir(exist_ok=True)
    request = {"cpu": cpu, "compiler": COMPILER, "weights": None} | (request or {})
    return Built(folder, source, "tvm", _OUTPUTS, request=request, **fields)


def build_variant(folder, source, *, cpu="x86-64-v3", request=None, dims=None):
    """Does what `build` does, but captures each model only once, which saves nearly half."""
    key = source, repr(dims)
    if key not in _FIRST_BUILDS:
        _FIRST_BUILDS[key] = build(folder, source, cpu=cpu, request=request, dims=dims, seed=0)
        return _FIRST_BUILDS[key]
    first = _FIRST_BUILDS[key]
    folder.mkdir(exist_ok=True)
    for name in "graph", "weights", "signature":
        shutil.copy(first.folder / name, folder)
    built = copy.copy(first)
    vars(built).pop("artifact", None)
    built.folder, built.path = folder, folder / _OUTPUTS[0]
    fields = {"code": folder / "code", "debug_files": folder / "debug", "scratch": folder}
    fields |= {"cpu": cpu, "cuda_archs": None, "settings": {}, "options": {}, "extra_inputs": {}}
    built.request = dataclasses.replace(first.request, **fields | (request or {}))
    backends.compile(_BACKEND, built.request)
    files, manifest = [folder / name for name in _OUTPUTS], folder / "model.manifest.json"
    backends.link(_BACKEND, folder / "code", Weights(folder / "weights"), files, manifest)
    built.manifest = Manifest.read(manifest)
    return built


def _call_on_avx2(dtype, name, *operands):
    """Stands in for an int8 instruction of AVX-512, with those of AVX2 on each half."""
    element, _, lanes = dtype.partition("x")
    lanes, (in_twos, in_fours) = int(lanes), int8_matmul._INSTRUCTIONS[8]
    if "vpdpbusd" in name:
        total, unsigned, signed = operands
        ones = tirx.Broadcast(tirx.IntImm("int16", 1), 2 * lanes)
        # AVX2's sums of pairs saturate and this instruction's do not, so the top bit goes apart.
        for bits in 0x7F7F7F7F, -0x7F7F7F80:
            mask = tirx.Broadcast(tirx.IntImm("int32", bits), lanes)
            part = tirx.bitwise_and(tirx.reinterpret(dtype, unsigned), mask)
            part = tirx.reinterpret(f"int8x{4 * lanes}", part)
            pairs = _call_on_avx2(f"int16x{2 * lanes}", "pmaddubs", part, signed)
            total = tirx.Add(total, _call_on_avx2(dtype, "pmaddw", pairs, ones))
        return total

    def shuffle(vectors, positions):
        return tirx.Shuffle(vectors, [tirx.IntImm("int32", n) for n in positions])

    name, step = (in_twos, 16) if element == "int16" else (in_fours, 8)
    parts = [
        tirx.call_llvm_pure_intrin(
            f"{element}x{step}",
            name,
            *(shuffle([x], range(2 * n, 2 * (n + step))) for x in operands),
        )
        for n in range(0, lanes, step)
    ]
    return shuffle(parts, range(lanes))


@contextlib.contextmanager
def _runnable_here(cpu):
    """Yields the level to build for. If this CPU lacks AVX-512, its loops are compiled for AVX2."""
    if runnable_levels([cpu]):
        yield cpu
        return
    real = compiling.cpu_target_named
    narrow = dataclasses.replace(real(cpu).cpu, llvm_options=real("x86-64-v3").cpu.llvm_options)
    with (
        mock.patch.object(compiling, "cpu_target_named", lambda _: CpuTarget(narrow)),
        mock.patch.object(int8_matmul, "_call", _call_on_avx2),
    ):
        yield "x86-64-v3"


def build_to_run(folder, source, *, cpu, **fields):
    """Does what `build_variant` does, but the result runs on any CPU that has AVX2."""
    with _runnable_here(cpu) as level:
        return build_variant(folder, source, cpu=level, **fields)


def failures(built):
    return simulation.failures(built) if ON_GPU else built.failures()


def disagreements(
    folder, expressions, inputs, *, members="pass", dims=None, cpu="x86-64-v3", request=None
):
    """Returns how the module differs from eager. Each line of `expressions` is a named output."""
    source = with_expressions(expressions, inputs, members, dims)
    request = (request or {}) | {"cuda_archs": CUDA_ARCHS}
    return failures(build_to_run(folder, source, cpu=cpu, request=request, dims=dims))


def layer_disagreements(folder, definitions, inputs, **fields):
    """Returns `disagreements` for layers, one on each line, that are applied to `x`."""
    lines = [line.strip() for line in definitions.strip().splitlines()]
    members = f"self.layers = nn.ModuleList([{', '.join(lines)}])"
    expressions = "\n".join(f"self.layers[{number}](x)" for number in range(len(lines)))
    return disagreements(folder, expressions, inputs, members=members, **fields)
