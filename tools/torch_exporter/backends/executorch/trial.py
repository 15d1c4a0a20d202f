"""Runs the program once. A kernel that lacks a dtype or a rank says so only when it is called."""

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from executorch.runtime import Runtime

from torch_artifacts.arguments import in_layout
from torch_artifacts.signature import Signature
from torch_artifacts.testing.cases import Case
from torch_exporter.backends import programs
from torch_exporter.errors import ExportError

_NOISE = ("[cpuinfo_utils", "with type id", "Traceback", "  ", "Process Fork")


def run_examples(
    program: Path,
    data: Path | None,
    signature: Signature,
    initial_state: Mapping[str, torch.Tensor],
    examples: Sequence[Case],
) -> None:
    """In a child process, since some kernels abort."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def run() -> None:
            os.dup2(log.fileno(), 2)
            sys.stderr = sys.__stderr__
            loaded = Runtime.get().load_program(program, data_path=data)
            for call in (call for case in examples for call in case.calls):
                assert call.inputs is not None
                method = signature.methods[call.method]
                tensors = [*(initial_state[name] for name in method.state), *call.inputs.values()]
                specs = programs.arguments(signature, call.method)
                loaded.load_method(call.method).execute(list(map(in_layout, specs, tensors)))

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        if child.exitcode:
            log.seek(0)
            lines = [line.rstrip() for line in log if not any(each in line for each in _NOISE)]
            raise ExportError(
                "\n  ".join(
                    [
                        f"the program fails on its example inputs (status {child.exitcode}):",
                        *lines[:8],
                    ]
                )
                + "\nA kernel may lack that dtype or rank. Change it, or use another back end."
            )
