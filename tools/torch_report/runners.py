"""The things that can be measured, behind one interface."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_artifacts
from torch_artifacts.arguments import flatten_result, in_layout
from torch_artifacts.signature import PRECISIONS, dtype_name
from torch_artifacts.testing.compare import Tolerances
from torch_exporter.model.eager import Eager
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel, named_tensors
from torch_exporter.references.recipes import InputMaker
from torch_report import backends, results
from torch_report.backends import libtorch
from torch_report.plan import Candidate, Settings, Workload
from torch_report.spans import Span

_SEED = 11  # Neither tracing nor the references have seen it.
_RUNFILES = Path("..")


@dataclasses.dataclass(frozen=True)
class Job:
    settings: Settings
    candidate: Candidate
    workload: Workload
    threads: int
    scratch: Path  # All of a report's processes share it.


class Runner(abc.ABC):
    """Making one is what counts as loading."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.method = job.settings.signature.methods[job.workload.method]
        self.device = torch.device(job.candidate.device)

    @abc.abstractmethod
    def description(self) -> results.Description: ...

    @abc.abstractmethod
    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """The call as a service would make it, with nothing left to prepare."""

    def outputs(self, result: Any) -> list[torch.Tensor]:
        return [each.cpu() for each in flatten_result(self.method, result)]

    def reset(self) -> None:  # noqa: B027 - not all have state
        """Puts the state back."""

    def profile(self, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
        return libtorch.record(self.bind(inputs), self.reset, calls, self.device)

    def tolerances(self) -> Tolerances:
        described = self.description()
        given = self.job.settings.tolerances
        return Tolerances(described.precision, **given, is_quantized=bool(described.quantize))

    def placed(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        pairs = zip(self.method.inputs, inputs, strict=True)
        return [in_layout(spec, each.to(self.device, copy=True)) for spec, each in pairs]


def user_model(settings: Settings) -> UserModel:
    return UserModel(ModelSpec.read(settings.model), _RUNFILES.resolve())


class OfEager(Runner):
    def __init__(self, job: Job, *, as_captured: bool = False) -> None:
        super().__init__(job)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise torch_artifacts.LoadError("torch finds no GPU.")
        self._model = user_model(job.settings)
        self._model.module.to(self.device)
        self._eager = Eager(self._model, job.settings.signature)
        # Capture does without nn.Transformer's fused path, but a service would have it.
        torch.backends.mha.set_fastpath_enabled(not as_captured)

    def description(self) -> results.Description:
        used = {dtype_name(each.dtype) for _, each in named_tensors(self._model.module)}
        used |= {spec.dtype for spec in (*self.method.inputs, *self.method.outputs)}
        return results.Description("eager", next((x for x in PRECISIONS if x in used), "float32"))

    def make_inputs(self) -> list[torch.Tensor]:
        recipe = {"seed": _SEED, "sizes": self.job.workload.sizes, "vary": False}
        maker = InputMaker(self._model, self.job.settings.signature)
        return list(maker.make(self.method.name, recipe).values())

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        smallest = {name: dim.min for name, dim in self._model.spec.dims.items()}
        call = self._model.inputs(self.method.name, smallest, 0).with_tensors(self.placed(inputs))
        entry_point = self._model.entry_point(self.method.name)
        return functools.partial(entry_point, *call.args, **call.kwargs)

    def reset(self) -> None:
        self._eager.reset()


class OfArtifact(Runner):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.candidate.manifest
        self._path = job.candidate.manifest
        self.artifact = torch_artifacts.load(self._path, threads=job.threads)

    def description(self) -> results.Description:
        return backends.describe(self.artifact.manifest)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        next_input = iter(self.placed(inputs)).__next__
        kwargs = {each.name: each.nest.build(next_input) for each in self.method.parameters}
        return functools.partial(self.artifact.method(self.method.name), **kwargs)

    def reset(self) -> None:
        self.artifact.reset()

    def profile(self, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
        manifest = self.artifact.manifest
        profiler = backends.own_profiler(manifest)
        if not profiler:
            return super().profile(inputs, calls)
        return profiler(
            manifest, self._path.parent, self.job.threads, self.method, self.placed(inputs), calls
        )
