"""Runs an artifact_report with peers: the engines that a team would use without these rules.

Each is exported for exactly the size that it is timed at, which is its best case.
"""

import abc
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


class _Peer(Runner):
    """Runs a model on another engine. The model must have flat inputs and outputs, and no state."""

    title: str

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.path = self._exported_path(job.scratch, job.workload)

    @classmethod
    def _exported_path(cls, scratch: Path, workload: Workload) -> Path:
        return scratch / f"{cls.title} {workload}"

    @classmethod
    def prepare(cls, settings: Settings, workloads: Sequence[Workload], scratch: Path) -> Candidate:
        """Exports the model for each workload, and returns the peer as a candidate."""
        model = load_model(settings)
        for workload in workloads:
            print(f"Exporting {workload} for {cls.title}", file=sys.stderr)
            call = model.inputs(workload.method, workload.sizes, 0)
            with quiet.output_discarded():
                program = torch.export.export(model.module, call.args, dict(call.kwargs))
                cls.save(program, cls._exported_path(scratch, workload))
        return Candidate(cls.title, f"benchmarks.peers:{cls.__name__}")

    @staticmethod
    @abc.abstractmethod
    def save(program: torch.export.ExportedProgram, path: Path) -> None: ...

    def description(self) -> Description:
        return Description("peer", "float32", file_bytes=self.path.stat().st_size)

    def profile(self, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
        return []

    def outputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(map(torch.as_tensor, self.bind(inputs)()))


class OnnxRuntime(_Peer):
    title = "ONNX Runtime"

    def __init__(self, job: Job) -> None:
        import onnxruntime

        super().__init__(job)
        options = onnxruntime.SessionOptions()  # All graph optimizations are on by default.
        options.intra_op_num_threads = job.threads
        self._session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])

    @staticmethod
    def save(program: torch.export.ExportedProgram, path: Path) -> None:
        torch.onnx.export(program, (), path, dynamo=True, external_data=False)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        pairs = zip(self._session.get_inputs(), inputs, strict=True)
        feed = {described.name: each.numpy() for described, each in pairs}
        return functools.partial(self._session.run, None, feed)


class PlainXnnpack(_Peer):
    title = "plain XNNPACK script"

    def __init__(self, job: Job) -> None:
        from executorch.extension.pybindings import portable_lib
        from executorch.runtime import Runtime

        super().__init__(job)
        portable_lib._unsafe_reset_threadpool(job.threads)
        self._program = Runtime.get().load_program(self.path)
        self._forward = self._program.load_method("forward")

    @staticmethod
    def save(program: torch.export.ExportedProgram, path: Path) -> None:
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        path.write_bytes(edge.to_executorch().buffer)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        return functools.partial(self._forward.execute, list(inputs))


if __name__ == "__main__":
    sys.exit(cli.main(sys.argv[1:], [OnnxRuntime.prepare, PlainXnnpack.prepare]))
