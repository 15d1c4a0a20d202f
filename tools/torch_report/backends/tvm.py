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
    spans: list[Span] = []
    start = 0

    def instrument(_function: Any, name: str, is_before: bool, *_: Any) -> None:
        nonlocal start
        now = time.perf_counter_ns()
        # TVM numbers the kernels that share a name.
        if not is_before and (kernel := re.fullmatch(r"kernel_(.*?)\d*", name)):
            spans.append(Span(kernel[1], start, now))
        start = time.perf_counter_ns()

    program = tvm.load(manifest, folder, threads, instrument)
    for count in (1, calls):  # The first fills the memory pool.
        spans.clear()
        for _ in range(count):
            session, before = program.new_session(), time.perf_counter_ns()
            session.run(method.name, list(inputs))
            spans.append(Span(CALL, before, time.perf_counter_ns()))
    return spans
