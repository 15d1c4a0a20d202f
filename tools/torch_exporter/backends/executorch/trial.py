"""Runs the program beside its graph.

A kernel that lacks a dtype or a rank says so only when called, and a delegate that misreads an
operator never does. This catches gross faults; the tests hold the program to its tolerances.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from executorch.runtime import Runtime

from torch_artifacts.arguments import in_layout
from torch_artifacts.signature import TensorSpec
from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch
from torch_exporter.backends import CompileRequest, programs
from torch_exporter.errors import ExportError

_NOISE = ("[cpuinfo_utils", "with type id", "Traceback", "  ", "Process Fork")
_MOST_LINES = 8
# As a share of the largest element: far more than rounding explains.
_GROSS_ERROR = {"float64": 0.01, "float32": 0.01, "float16": 0.1, "bfloat16": 0.3}


def run_examples(
    request: CompileRequest, program: Path, data: Path | None, weights: Mapping[str, torch.Tensor]
) -> None:
    """In a child process, since some kernels abort."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def run() -> None:
            os.dup2(log.fileno(), 2)
            sys.stderr = sys.__stderr__
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            _compare(request, program, data, weights)

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        if child.exitcode:
            log.seek(0)
            lines = [line.rstrip() for line in log if not any(each in line for each in _NOISE)]
            title = f"the program fails on its example inputs (status {child.exitcode}):"
            raise ExportError(
                "\n  ".join([title, *lines[:_MOST_LINES]])
                + "\nChange that part of the model, or try `xnnpack = False` or another back end."
            )


def _compare(
    request: CompileRequest, program: Path, data: Path | None, weights: Mapping[str, torch.Tensor]
) -> None:
    loaded = Runtime.get().load_program(program, data_path=data)
    for call in (call for case in request.examples for call in case.calls):
        assert call.inputs is not None
        method = request.signature.methods[call.method]
        specs = programs.arguments(request.signature, call.method)
        tensors = [*(weights[name] for name in method.state), *call.inputs.values()]
        arguments = list(map(in_layout, specs, tensors))
        results = loaded.load_method(call.method).execute(arguments)

        as_traced = {
            name: request.graph.weights[name].empty().copy_(weights[name])
            for name in request.graph.methods[call.method].reads
            if name
        }
        module = programs.module_for(request.graph, request.signature, call.method, as_traced)
        result_specs = [*method.outputs, *specs[: len(method.state)]]
        for spec, got, want in zip(result_specs, results, module(*arguments), strict=True):
            if problem := _gross_mismatch(request, spec, got, want):
                sys.exit(f"'{spec.name}' of '{call.method}' is wrong: {problem}")


def _gross_mismatch(
    request: CompileRequest, spec: TensorSpec, got: torch.Tensor, want: torch.Tensor
) -> str | None:
    if request.settings.get("quantize") or not want.is_floating_point():
        # Rounding may move these a long way, as it does an argmax.
        return None if got.dtype == want.dtype else f"dtype is {got.dtype}, expected {want.dtype}"
    finite = want[want.isfinite()].abs()
    atol = _GROSS_ERROR[request.graph.precision] * max(
        float(finite.max()) if len(finite) else 0, 0.01
    )
    return mismatch(
        got, Expected.of(spec.name, want), Tolerances(request.graph.precision, atol=atol)
    )
