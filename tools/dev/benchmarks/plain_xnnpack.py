"""Runs an artifact_report with one more candidate: ExecuTorch as a plain script would export it.

It is exported for exactly the size that it is timed at, which is its best case.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_exporter import quiet
from torch_report import cli
from torch_report.plan import Candidate, Settings, Workload
from torch_report.results import Description
from torch_report.runners import Job, Runner, load_model
from torch_report.spans import Span

_TITLE = "plain XNNPACK script"


def prepare(settings: Settings, workloads: Sequence[Workload], scratch: Path) -> Candidate:
    """Exports the model for each workload. It must have flat inputs and outputs, and no state."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    model = load_model(settings)
    for workload in workloads:
        print(f"Exporting {workload} for the {_TITLE}", file=sys.stderr)
        call = model.inputs(workload.method, workload.sizes, 0)
        with quiet.output_discarded():
            program = torch.export.export(model.module, call.args, dict(call.kwargs))
            edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
            (scratch / f"{workload}.pte").write_bytes(edge.to_executorch().buffer)
    return Candidate(_TITLE, "benchmarks.plain_xnnpack:PlainXnnpack")


class PlainXnnpack(Runner):
    def __init__(self, job: Job) -> None:
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        super().__init__(job)
        self._path = job.scratch / f"{job.workload}.pte"
        portable_lib._unsafe_reset_threadpool(job.threads)
        self._program = Runtime.get().load_program(self._path)
        self._forward = self._program.load_method("forward")

    def description(self) -> Description:
        return Description("peer", "float32", file_bytes=self._path.stat().st_size)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        return functools.partial(self._forward.execute, list(inputs))

    def outputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self.bind(inputs)())

    def profile(self, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
        return []


if __name__ == "__main__":
    sys.exit(cli.main(sys.argv[1:], [prepare]))
