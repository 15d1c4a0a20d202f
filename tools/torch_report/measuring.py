"""Compares the candidates on one workload, and adds what it finds to the report."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from torch_artifacts.signature import Axis
from torch_report import noise, spans
from torch_report.plan import EAGER, Candidate, ReportError, Settings, Workload
from torch_report.processes import CandidateError, WorkerProcess
from torch_report.results import Accuracy, CandidateResult, Comparison, Latency, Measurement, Report
from torch_report.runners import Job
from torch_report.worker import Worker

_Item = TypeVar("_Item")
_PROFILED_CALLS = 10
_ATTEMPTS = 3


@dataclasses.dataclass(frozen=True)
class Options:
    turn_seconds: float
    max_noise: float
    profile: bool
    verbose: bool
    scratch: Path


class Benchmark:
    def __init__(
        self, settings: Settings, workload: Workload, options: Options, report: Report
    ) -> None:
        self._settings, self._workload = settings, workload
        self._options, self._report = options, report
        item, self._items = _throughput_unit(settings, workload)
        self._comparison = Comparison(str(workload), workload.method, workload.sizes, item)
        self._running: dict[str, WorkerProcess] = {}
        self._load_seconds: dict[str, float] = {}

    def run(self) -> Mapping[str, Sequence[spans.Span]]:
        """Measures every candidate, and returns the profilers' spans by candidate name."""
        candidates, traces = self._settings.candidates, {}
        with contextlib.ExitStack() as processes:
            for candidate in self._progress("loading", candidates):
                with self._dropping_on_failure(candidate.name):
                    self._load(candidate, processes)
            times = self._steady_times()
            for candidate in self._progress("checking", candidates):
                if candidate.name in self._running:
                    with self._dropping_on_failure(candidate.name):
                        self._check_and_record(candidate, times)
            for name in self._progress(
                "profiling", [*self._comparison.measured] * self._options.profile
            ):
                traces[name] = self._profile(name)
        self._report.comparisons.append(self._comparison)
        return traces

    def _load(self, candidate: Candidate, processes: contextlib.ExitStack) -> None:
        if reason := candidate.skip_reason(self._workload):
            raise CandidateError(reason)
        threads, options = self._report.threads, self._options
        job = Job(self._settings, candidate, self._workload, threads, options.scratch)
        if candidate.name == EAGER:
            # A separate process keeps the case's tensors out of eager PyTorch's peak memory.
            with contextlib.closing(WorkerProcess(job, verbose=options.verbose)) as writer:
                writer.ask(Worker.write_case)
        process = WorkerProcess(job, verbose=options.verbose)
        processes.callback(process.close)
        description, self._load_seconds[candidate.name] = process.ask(Worker.load)
        self._report.candidates[candidate.name].description = description
        process.ask(Worker.prepare_call)
        self._running[candidate.name] = process

    def _steady_times(self) -> dict[str, list[float]]:
        """Returns latencies by candidate, without those that stay noisy in every attempt."""
        for _ in range(_ATTEMPTS):
            turns = self._take_turns()
            reasons = {
                x: noise.why_unreliable(turns[x], self._options.max_noise) for x in self._running
            }
            if not any(reasons.values()):
                break
        # Every speed is a ratio to eager PyTorch's.
        shared = reasons[EAGER] and "eager PyTorch's timings are withheld"
        self._comparison.withheld = {x: str(y or shared) for x, y in reasons.items() if y or shared}
        steady = self._running.keys() - self._comparison.withheld.keys()
        return {name: [x for turn in turns[name] for x in turn.latencies] for name in steady}

    def _take_turns(self) -> dict[str, list[noise.Turn]]:
        """Times the candidates round-robin, so that a passing disturbance affects all alike."""
        turns: dict[str, list[noise.Turn]] = {name: [] for name in self._running}
        order = list(itertools.product(range(self._report.rounds), self._running))
        for _, name in self._progress("timing", order):
            if name in self._running:
                with self._dropping_on_failure(name):
                    process = self._running[name]
                    turns[name].append(process.ask(Worker.take_turn, self._options.turn_seconds))
        return turns

    def _check_and_record(self, candidate: Candidate, times: Mapping[str, list[float]]) -> None:
        name = candidate.name
        process, entry = self._running[name], self._report.candidates[name]
        # This comes before the references, which include the largest sizes.
        memory = process.ask(Worker.peak_memory)
        if candidate.cases and not entry.accuracy.calls:
            entry.accuracy += process.ask(Worker.check_references)
        if name != EAGER:
            entry.accuracy += process.ask(Worker.check_timed_call)
        if self._report.metric and entry.score is None and (name == EAGER or entry.is_artifact):
            self._score(entry, process)
        if name not in times:
            return
        latency = Latency.of(times[name])
        self._comparison.measured[name] = Measurement(
            latency,
            Latency.of(times[EAGER]).median_seconds / latency.median_seconds,
            self._items / latency.mean_seconds,
            self._load_seconds[name],
            *memory,
        )

    def _score(self, entry: CandidateResult, process: WorkerProcess) -> None:
        try:
            score, failures = process.ask(Worker.score)
        except CandidateError as error:
            if not entry.is_artifact:
                raise
            score, failures = None, [str(error)]
        entry.score = score if score is not None and math.isfinite(score) else None
        entry.accuracy += Accuracy(failures=tuple(failures))

    def _profile(self, name: str) -> Sequence[spans.Span]:
        measurement = self._comparison.measured[name]
        try:
            recorded = self._running[name].ask(Worker.profile, _PROFILED_CALLS)
        except CandidateError as error:
            measurement.why_no_profile = str(error)
            return []
        measurement.operators = spans.by_operator(recorded, _PROFILED_CALLS)
        return recorded

    @contextlib.contextmanager
    def _dropping_on_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except CandidateError as error:
            if name == EAGER:  # Nothing can be compared without the baseline.
                raise ReportError(f"eager PyTorch cannot run {self._workload}: {error}") from None
            self._running.pop(name, None)
            self._comparison.not_run[name] = str(error)

    def _progress(self, step: str, items: Sequence[_Item]) -> Iterable[_Item]:
        title = f"{self._workload}: {step}"
        # With `disable=None`, the bar shows only on a terminal.
        return tqdm(items, title, leave=False, mininterval=1, disable=None) if items else ()


def _throughput_unit(settings: Settings, workload: Workload) -> tuple[str, int]:
    """Returns what throughput counts (a dim, or "call"), and how many one call processes."""
    inputs = settings.signature.methods[workload.method].inputs
    leading = inputs[0].shape[0] if inputs and inputs[0].shape else None
    if isinstance(leading, Axis):
        return leading.dim, workload.sizes[leading.dim]
    return "call", 1
