"""Builds TVM modules in the test's own process."""

import os

import pytest
import simulation
from scratch_artifacts import Built, compiler
from scratch_models import with_expressions

COMPILER = compiler()
ON_GPU = bool(os.environ.get("ON_SIMULATED_GPU"))
CUDA_ARCHS = [86] if ON_GPU else None
cpu_only = pytest.mark.skipif(ON_GPU, reason="it is about the CPU, or calls from Python")


def build(folder, source, *, cpu="x86-64-v3", request=None, **fields):
    folder.mkdir(exist_ok=True)
    request = {"cpu": cpu, "compiler": COMPILER, "weights": None} | (request or {})
    outputs = ["model.so", "model.weights.safetensors"]
    return Built(folder, source, "tvm", outputs, request=request, **fields)


def failures(built):
    return simulation.failures(built) if ON_GPU else built.failures()


def disagreements(folder, expressions, inputs, *, members="pass", dims=None, **fields):
    """With eager PyTorch. Each line of `expressions` becomes an output that is named after it."""
    source = with_expressions(expressions, inputs, members, dims)
    fields["request"] = fields.get("request", {}) | {"cuda_archs": CUDA_ARCHS}
    return failures(build(folder, source, dims=dims, seed=0, **fields))
