"""One interface for loading and calling a candidate, whether eager PyTorch or an artifact."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import torch_artifacts
from torch_artifacts.signature import PRECISIONS, dtype_name
from torch_artifacts.tensors import flatten_result, in_layout
from torch_artifacts.testing.compare import Tolerances
from torch_exporter.model.eager import Eager
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel, named_tensors
from torch_exporter.references.input_generator import InputGenerator
from torch_report import backends, torch_profiler
from torch_report.plan import Candidate, Settings, Workload
from torch_report.results import Description
from torch_report.spans import Span

_SEED = 11  # Neither capture nor the references use this seed.
_RUNFILES = Path("..")


@dataclasses.dataclass(frozen=True)
class Job:
    """One candidate on one workload."""

    settings: Settings
    candidate: Candidate
    workload: Workload
    threads: int
    scratch: Path  # All of a report's processes share it.


class Runner(abc.ABC):
    """A loaded candidate. The time that its constructor takes is reported as the load time."""

    _bound: list[torch.Tensor]  # The inputs of the last `bind`, which a call may change.

    def __init__(self, job: Job) -> None:
        self.job = job
        self.method = job.settings.signature.methods[job.workload.method]
        self.device = torch.device(job.candidate.device)

    @abc.abstractmethod
    def description(self) -> Description: ...

    @abc.abstractmethod
    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        """Returns the call to time, with its arguments prepared as a service would pass them."""

    def outputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Makes one call, and returns its flat outputs."""
        result = self.bind(inputs)()
        return [each.cpu() for each in flatten_result(self.method, result, self._bound)]

    def reset(self) -> None:  # noqa: B027 - a candidate may have no state
        """Restores the initial state."""

    def profile(self, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
        return torch_profiler.record(self.bind(inputs), self.reset, calls, self.device)

    def tolerances(self) -> Tolerances:
        described = self.description()
        given = self.job.settings.tolerances
        return Tolerances(described.precision, **given, quantize=described.quantize)

    def to_device(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Returns copies of the inputs on the candidate's device, in the signature's layouts."""
        pairs = zip(self.method.inputs, inputs, strict=True)
        self._bound = [in_layout(spec, each.to(self.device, copy=True)) for spec, each in pairs]
        return self._bound


def load_model(settings: Settings) -> UserModel:
    return UserModel(ModelSpec.read(settings.model), _RUNFILES.resolve())


class EagerRunner(Runner):
    def __init__(self, job: Job, *, as_captured: bool = False) -> None:
        super().__init__(job)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise torch_artifacts.LoadError("torch finds no GPU.")
        self._model = load_model(job.settings)
        self._model.module.to(self.device)
        self._eager = Eager(self._model, job.settings.signature)
        # Capture turns nn.Transformer's fast path off, but a service would leave it on.
        torch.backends.mha.set_fastpath_enabled(not as_captured)

    def description(self) -> Description:
        used = {dtype_name(each.dtype) for _, each in named_tensors(self._model.module)}
        used |= {spec.dtype for spec in (*self.method.inputs, *self.method.outputs)}
        return Description("eager", next((x for x in PRECISIONS if x in used), "float32"))

    def make_inputs(self) -> list[torch.Tensor]:
        input_settings = {"seed": _SEED, "sizes": self.job.workload.sizes, "vary": False}
        generator = InputGenerator(self._model, self.job.settings.signature)
        return list(generator.make(self.method.name, input_settings).values())

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        smallest = {name: dim.min for name, dim in self._model.spec.dims.items()}
        example = self._model.inputs(self.method.name, smallest, 0)
        call = example.with_inputs(self.method, self.to_device(inputs))
        entry_point = self._model.entry_point(self.method.name)
        return functools.partial(entry_point, *call.args, **call.kwargs)

    def reset(self) -> None:
        self._eager.reset()


class ArtifactRunner(Runner):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        assert job.candidate.manifest
        self.artifact = torch_artifacts.load(job.candidate.manifest, threads=job.threads)
        self.manifest, self.folder = self.artifact.manifest, job.candidate.manifest.parent

    def description(self) -> Description:
        manifest = self.manifest
        graph_share = backends.find_hook(manifest.backend, "graph_share")
        share = graph_share(manifest.details) if graph_share else None
        size = sum(file.size for file in manifest.files)
        return Description(manifest.backend, manifest.precision, manifest.quantize, size, share)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Callable[[], Any]:
        next_input = iter(self.to_device(inputs)).__next__
        kwargs = {each.name: each.tree.build(next_input) for each in self.method.parameters}
        return functools.partial(self.artifact.method(self.method.name), **kwargs)

    def reset(self) -> None:
        self.artifact.reset()

    def profile(self, inputs: Sequence[torch.Tensor], calls: int) -> list[Span]:
        own_profiler = backends.find_hook(self.manifest.backend, "profile")
        # On a GPU, torch's profiler sees every kernel, whichever library launches it.
        if not own_profiler or self.manifest.target.device != "cpu":
            return super().profile(inputs, calls)
        return list(own_profiler(self, self.to_device(inputs), calls))
