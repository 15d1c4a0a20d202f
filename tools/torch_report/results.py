"""The results of a report. These fields are the keys of report.json (docs/reference/report.md)."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Description:
    backend: str
    precision: str
    quantize: str | None = None
    file_bytes: int | None = None
    graph_share: float | None = None  # The fraction of operators that the back end compiled.

    @property
    def dtype(self) -> str:
        return self.quantize or self.precision


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """The worst error over some calls. It is None if a shape, a NaN or an infinity differed."""

    calls: int = 0
    largest_error: float | None = 0
    least_cosine: float | None = 1
    failures: tuple[str, ...] = ()

    def __add__(self, other: "Accuracy") -> "Accuracy":
        return Accuracy(
            self.calls + other.calls,
            _worse(max, self.largest_error, other.largest_error),
            _worse(min, self.least_cosine, other.least_cosine),
            self.failures + other.failures,
        )


def _worse(
    choose: Callable[[float, float], float], first: float | None, second: float | None
) -> float | None:
    return None if first is None or second is None else choose(first, second)


@dataclasses.dataclass(frozen=True)
class Latency:
    calls: int
    median_seconds: float
    p95_seconds: float
    p99_seconds: float
    mean_seconds: float

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        median, p95, p99 = map(float, numpy.percentile(seconds, [50, 95, 99]))
        return cls(len(seconds), median, p95, p99, statistics.fmean(seconds))


@dataclasses.dataclass(frozen=True)
class OperatorTime:
    name: str
    device: str
    uses: float  # Per call of the method, as is `seconds`.
    seconds: float  # Self time, which excludes the operators that this one called.


@dataclasses.dataclass
class Measurement:
    latency: Latency
    speed: float  # The speedup over eager PyTorch on the CPU.
    items_per_second: float
    load_seconds: float
    peak_memory_bytes: int
    peak_gpu_memory_bytes: int | None
    operators: list[OperatorTime] = dataclasses.field(default_factory=list)
    why_no_profile: str | None = None


@dataclasses.dataclass
class CandidateResult:
    """What holds for a candidate on all workloads. It has no description if it never loaded."""

    is_artifact: bool
    description: Description | None = None
    accuracy: Accuracy = dataclasses.field(default_factory=Accuracy)
    score: float | None = None  # By the model's `metric`.


@dataclasses.dataclass
class Comparison:
    """The measurements of all candidates on one workload."""

    name: str
    method: str
    sizes: Mapping[str, int]
    item: str  # What throughput counts: the first input's leading dim, or "call".
    measured: dict[str, Measurement] = dataclasses.field(default_factory=dict)
    not_run: dict[str, str] = dataclasses.field(default_factory=dict)  # Reasons by candidate.
    withheld: dict[str, str] = dataclasses.field(default_factory=dict)  # Likewise, for noisy ones.


@dataclasses.dataclass
class Report:
    model: str
    command: str
    machine: Mapping[str, Any]
    threads: int
    rounds: int
    candidates: dict[str, CandidateResult]
    comparisons: list[Comparison] = dataclasses.field(default_factory=list)
    not_measured: dict[str, str] = dataclasses.field(default_factory=dict)  # Reasons by workload.
    metric: str | None = None  # The name of the model's `metric`.

    def fastest(self, comparisons: Sequence[Comparison], dtype: str | None = None) -> str | None:
        """Returns the fastest artifact that is within tolerance and ran in every comparison."""
        if any(each.withheld for each in comparisons):
            return None
        speeds = {
            name: self.speed(name, comparisons)
            for name, entry in self.candidates.items()
            if entry.is_artifact
            and entry.description
            and not entry.accuracy.failures
            and dtype in (None, entry.description.dtype)
            and all(name in each.measured for each in comparisons)
        }
        return max(speeds, key=speeds.__getitem__, default=None)

    @staticmethod
    def speed(name: str, comparisons: Sequence[Comparison]) -> float:
        return statistics.geometric_mean(each.measured[name].speed for each in comparisons)

    def to_json(self) -> dict[str, Any]:
        content = dataclasses.asdict(self)
        for written, each in zip(content["comparisons"], self.comparisons, strict=True):
            written["fastest"] = self.fastest([each])
        fastest = self.fastest(self.comparisons)
        return {"format_version": FORMAT_VERSION, "fastest": fastest, **content}
