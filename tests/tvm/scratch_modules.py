"""Builds TVM modules in the test's own process."""

import os
from pathlib import Path

from scratch_artifacts import Built

(_SDK,) = [each for each in os.environ["COMPILER_FILES"].split() if each.endswith("/root")]
COMPILER = str(Path(_SDK, "bin/x86_64-conda-linux-gnu-g++").absolute())


def build(folder, source, *, cpu="x86-64-v3", request=None, **fields):
    folder.mkdir(exist_ok=True)
    request = {"cpu": cpu, "compiler": COMPILER, "weights": None} | (request or {})
    outputs = ["model.so", "model.weights.safetensors"]
    return Built(folder, source, "tvm", outputs, request=request, **fields)


def disagreements(folder, expressions, inputs, *, members="pass", dims=None, **fields):
    """With eager PyTorch. Each line of `expressions` becomes an output that is named after it."""
    lines = [line.strip() for line in expressions.strip().splitlines()]
    source = f"""
        F, nan, inf = nn.functional, torch.nan, torch.inf
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                {members}
            def forward(self, {", ".join(inputs)}):
                return {{{", ".join(f"{line!r}: ({line})" for line in lines)}}}
        def get_inputs({", ".join(dims or {})}): return ({", ".join(inputs.values())},)
    """
    return build(folder, source, dims=dims, seed=0, **fields).failures()
