"""TVM, which has no fallback: its build fails on an operator that it cannot compile."""

import dataclasses
import re
import time
from collections.abc import Sequence
from typing import Any

import torch

from torch_artifacts.backends import LoadRequest, tvm
from torch_report.runners import ArtifactRunner
from torch_report.spans import CALL, Span


def graph_share(_details: object) -> float:
    return 1


def profile(runner: ArtifactRunner, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
    """Records each kernel through the virtual machine's instrument callback.

    The spans are placed end to end, since the gaps between them are mostly the callback's own time.
    """
    spans: list[Span] = []
    start = elapsed = 0

    def instrument(_function: Any, name: str, is_before: bool, *_: Any) -> None:
        nonlocal start, elapsed
        duration = time.perf_counter_ns() - start
        # TVM appends a number to kernels that share a name.
        if not is_before and (kernel := re.fullmatch(r"kernel_(.*?)\d*", name)):
            spans.append(Span(kernel[1], elapsed, elapsed := elapsed + duration))
        start = time.perf_counter_ns()

    signature = runner.manifest.signature
    manifest = dataclasses.replace(runner.manifest, signature=signature.with_variants_as_methods())
    request = LoadRequest(
        manifest, runner.folder, runner.job.threads, cpu=runner.artifact.cpu_level
    )
    program = tvm.Program(request, instrument)
    name = signature.methods[runner.method.name].code_for([each.shape for each in inputs])
    for count in (1, calls):  # A warm-up call fills the memory pool.
        spans.clear()
        for _ in range(count):
            before = elapsed
            program.new_session().run(name, list(inputs))
            spans.append(Span(CALL, before, elapsed))
    return spans
