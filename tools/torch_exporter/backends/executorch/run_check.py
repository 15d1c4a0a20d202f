"""Runs the finished program on the example inputs, and compares it with the captured graph.

A kernel that lacks a dtype or a rank fails only when called, and a delegate that misreads an
operator never fails at all.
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
from torch_exporter.backends.sanity_check import find_mismatch
from torch_exporter.errors import ExportError

_NOISE = ("[cpuinfo_utils", "with type id", "Traceback", "  ", "Process Fork")
_MAX_LINES = 8


def run_examples(
    request: CompileRequest, program: Path, data: Path | None, weights: Mapping[str, torch.Tensor]
) -> None:
    """Raises if the program fails or is wrong. It runs in a child process, as kernels may abort."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def run() -> None:
            os.dup2(log.fileno(), 2)
            sys.stderr = sys.__stderr__
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            loaded = Runtime.get().load_program(program, data_path=data)
            methods = {name: loaded.load_method(name) for name in request.signature.methods}
            if problem := find_mismatch(request, weights, lambda name, x: methods[name].execute(x)):
                sys.exit(problem)

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        if child.exitcode:
            log.seek(0)
            lines = [line.rstrip() for line in log if not any(each in line for each in _NOISE)]
            title = f"The program fails on its example inputs (status {child.exitcode}):"
            raise ExportError(
                "\n  ".join([title, *lines[:_MAX_LINES]])
                + "\nChange that part of the model, or try `xnnpack = False` or another back end."
            )
