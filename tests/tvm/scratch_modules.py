"""Builds TVM modules in the test's own process."""

import os

import pytest
import simulation
from scratch_artifacts import Built, compiler
from scratch_models import with_expressions

COMPILER = compiler()
ON_GPU = bool(os.environ.get("ON_SIMULATED_GPU"))
cpu_only = pytest.mark.skipif(ON_GPU, reason="it is about the CPU, or calls from Python")


def build(folder, source, *, cpu="x86-64-v3", request=None, **fields):
    folder.mkdir(exist_ok=True)
    request = {"cpu": cpu, "compiler": COMPILER, "weights": None} | (request or {})
    outputs = ["model.so", "model.weights.safetensors"]
    return Built(folder, source, "tvm", outputs, request=request, **fields)


def disagreements(folder, expressions, inputs, *, members="pass", dims=None, **fields):
    """With eager PyTorch. Each line of `expressions` becomes an output that is named after it."""
    source = with_expressions(expressions, inputs, members, dims)
    if ON_GPU:
        fields["request"] = fields.get("request", {}) | {"cuda_archs": [86]}
    built = build(folder, source, dims=dims, seed=0, **fields)
    return simulation.failures(built) if ON_GPU else built.failures()
