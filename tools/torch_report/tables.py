"""Formats a report as sentences and tables, which the terminal and the HTML page both show."""

import dataclasses
import statistics
from collections.abc import Sequence

import tabulate

from torch_report.plan import EAGER
from torch_report.results import Comparison, Measurement, Report

_MISSING = "-"


@dataclasses.dataclass(frozen=True)
class Table:
    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    notes: Sequence[str] = ()
    best: str | None = None  # The first cell of the row to highlight.

    def __str__(self) -> str:
        alignment = ["left", *["right"] * (len(self.headings) - 1)]
        body = tabulate.tabulate(
            self.rows, self.headings, disable_numparse=True, colalign=alignment
        )
        return "\n".join([self.title, *[body] * bool(self.rows), *self.notes])


def verdict(report: Report) -> list[str]:
    """Returns sentences that name the fastest artifacts and any workloads that were left out."""
    skipped = [f"This leaves out {name}: {reason}" for name, reason in report.not_measured.items()]
    return [*_winners(report), *skipped]


def _winners(report: Report) -> list[str]:
    comparisons, eager = report.comparisons, report.candidates[EAGER].description
    assert eager
    fastest, same_precision = report.fastest(comparisons), report.fastest(comparisons, eager.dtype)
    if any(each.withheld for each in comparisons):
        return [
            "No artifact is recommended, since the timings were too noisy even when repeated. "
            "Run this on an idle machine, with no more --threads than CPUs, or with more --seconds."
        ]
    if not fastest:
        if any(report.fastest([each]) for each in comparisons):
            return ["No one artifact runs every call within tolerance. See each call's fastest."]
        return ["No artifact runs here within tolerance."]

    def describe(name: str) -> str:
        described = report.candidates[name].description
        assert described
        speed = report.speed(name, comparisons)
        return f"{name} ({described.dtype}), at {speed:.2f} times eager PyTorch's speed."

    lines = [f"Fastest within tolerance: {describe(fastest)}"]
    if same_precision not in (None, fastest):
        lines.append(f"Fastest in the model's precision: {describe(str(same_precision))}")
    return lines


def latencies(report: Report, comparison: Comparison) -> Table:
    has_gpu = any(each.peak_gpu_memory_bytes is not None for each in comparison.measured.values())
    unit = "calls/s" if comparison.item == "call" else "items/s"
    headings = ["", "speed", "median ms", "p95 ms", "p99 ms", unit, "peak MB"]
    headings += ["GPU MB"] if has_gpu else []
    rows = [
        [
            name,
            f"{each.speed:.2f}x",
            _format_number(each.latency.median_seconds * 1e3),
            _format_number(each.latency.p95_seconds * 1e3),
            _format_number(each.latency.p99_seconds * 1e3),
            _format_number(each.items_per_second),
            _megabytes(each.peak_memory_bytes),
            *[_megabytes(each.peak_gpu_memory_bytes)] * has_gpu,
        ]
        for name, each in fastest_first(comparison)
    ]
    best = report.fastest([comparison])
    notes = [f"Fastest within tolerance: {best}"] if best else []
    notes += [f"{name} did not run: {reason}" for name, reason in comparison.not_run.items()]
    notes += [f"{name}'s timings are withheld: {why}" for name, why in comparison.withheld.items()]
    return Table(comparison.name, headings, rows, notes, best)


def properties(report: Report) -> Table:
    headings = ["", "back end", "precision", "operator coverage", "file MB", "load s"]
    headings += [
        "largest error",
        "least cosine",
        *[report.metric or ""] * bool(report.metric),
        "in tolerance",
    ]
    rows, notes = [], []
    for name, entry in report.candidates.items():
        described, accuracy = entry.description, entry.accuracy
        loads = [x.measured[name].load_seconds for x in report.comparisons if name in x.measured]
        if not described or not (loads or any(name in x.withheld for x in report.comparisons)):
            continue
        figures = {".1e": accuracy.largest_error, ".5f": accuracy.least_cosine}
        errors = [_MISSING if x is None else format(x, form) for form, x in figures.items()]
        errors.append("NO" if accuracy.failures else "yes")
        errors = errors if accuracy.calls else [_MISSING] * len(errors)
        if report.metric:
            errors.insert(-1, _MISSING if entry.score is None else f"{entry.score:.4g}")
        rows.append(
            [
                name,
                described.backend,
                described.dtype,
                _MISSING if described.graph_share is None else f"{described.graph_share:.0%}",
                _megabytes(described.file_bytes),
                _format_number(statistics.median(loads)) if loads else _MISSING,
                *errors,
            ]
        )
        notes += [f"{name} is out of tolerance: {each}" for each in accuracy.failures[:1]]
    return Table("Size, loading and error", headings, rows, notes)


def profiles(comparison: Comparison, max_rows: int = 8) -> list[Table]:
    return [
        _profile(f"{name}, {comparison.name}", each, max_rows)
        for name, each in fastest_first(comparison)
        if each.operators or each.why_no_profile
    ]


def _profile(title: str, measurement: Measurement, max_rows: int) -> Table:
    operators = measurement.operators
    rows = [
        [
            each.name if each.device == "cpu" else f"GPU: {each.name}",
            f"{each.uses:g}",
            _format_number(each.seconds * 1e3),
            f"{each.seconds / sum(x.seconds for x in operators if x.device == each.device):.0%}",
        ]
        for each in operators[:max_rows]
    ]
    notes = [f"Its profiler failed: {measurement.why_no_profile}"] if not rows else []
    return Table(title, ["operator", "uses", "ms a call", "share"], rows, notes)


def fastest_first(comparison: Comparison) -> list[tuple[str, Measurement]]:
    return sorted(comparison.measured.items(), key=lambda pair: -pair[1].speed)


def _megabytes(count: int | None) -> str:
    return _MISSING if count is None else _format_number(count / 1e6)


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"
