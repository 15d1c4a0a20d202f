"""The instrument of TVM's virtual machine, which it calls around each kernel."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.backends import tvm
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature
from torch_report.spans import CALL, Span


def record(
    manifest: Manifest,
    folder: Path,
    threads: int,
    method: MethodSignature,
    inputs: Sequence[torch.Tensor],
    calls: int,
) -> list[Span]:
    """The kernels are set end to end, since between them the instrument takes most of the time."""
    spans: list[Span] = []
    start = elapsed = 0

    def instrument(_function: Any, name: str, is_before: bool, *_: Any) -> None:
        nonlocal start, elapsed
        duration = time.perf_counter_ns() - start
        # TVM numbers the kernels that share a name.
        if not is_before and (kernel := re.fullmatch(r"kernel_(.*?)\d*", name)):
            spans.append(Span(kernel[1], elapsed, elapsed := elapsed + duration))
        start = time.perf_counter_ns()

    program = tvm.load(manifest, folder, threads, instrument)
    for count in (1, calls):  # The first fills the memory pool.
        spans.clear()
        for _ in range(count):
            before = elapsed
            program.new_session().run(method.name, list(inputs))
            spans.append(Span(CALL, before, elapsed))
    return spans
