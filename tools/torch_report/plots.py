"""Draws a report's bar charts of latency and memory, as SVG."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torch_report.results import Comparison, Report
from torch_report.tables import fastest_first

_STYLE: dict[Any, Any] = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "text.parse_math": False,  # A target's name may hold dollar signs.
}
_BEST, _ARTIFACT, _OTHER, _WRONG = "#1a7f37", "#6a9fd8", "#b4b9c0", "#d1242f"


def latencies(report: Report, comparison: Comparison) -> str:
    names, measured = zip(*fastest_first(comparison), strict=True)
    colours = [_colour(report, name, report.fastest([comparison])) for name in names]
    medians = [each.latency.median_seconds * 1e3 for each in measured]
    tails = [(x.latency.p95_seconds - x.latency.median_seconds) * 1e3 for x in measured]
    with matplotlib.style.context(_STYLE, after_reset=True):  # Ignores the user's matplotlibrc.
        figure = Figure(figsize=(10, 0.7 + 0.25 * len(names)), layout="constrained")
        latency, memory = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
        _bars(latency, medians, colours, "ms a call: the median, and a line to the 95th percentile")
        latency.errorbar(medians, range(len(names)), xerr=[[0] * len(names), tails], fmt="none")
        latency.collections[0].set_color("#24292f")
        _bars(memory, [x.peak_memory_bytes / 1e6 for x in measured], colours, "peak MB")
        latency.set_yticks(range(len(names)), names)
        latency.invert_yaxis()
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _bars(axes: Axes, lengths: Sequence[float], colours: Sequence[str], label: str) -> None:
    axes.barh(range(len(lengths)), lengths, color=colours, height=0.7)
    axes.set_xlabel(label)
    axes.grid(axis="x", color="#e6e8eb")
    axes.set_axisbelow(True)


def _colour(report: Report, name: str, best: str | None) -> str:
    entry = report.candidates[name]
    if entry.accuracy.failures:
        return _WRONG
    return _BEST if name == best else _ARTIFACT if entry.is_artifact else _OTHER
