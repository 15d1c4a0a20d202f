"""Runs the program beside its graph.

A kernel that lacks a dtype or a rank says so only when called, and a delegate that misreads an
operator never does.
"""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from executorch.runtime import Runtime

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.trial import disagreement
from torch_exporter.errors import ExportError

_NOISE = ("[cpuinfo_utils", "with type id", "Traceback", "  ", "Process Fork")
_MOST_LINES = 8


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
    methods = {name: loaded.load_method(name) for name in request.signature.methods}
    if problem := disagreement(request, weights, lambda name, given: methods[name].execute(given)):
        sys.exit(problem)
