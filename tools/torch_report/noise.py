"""Tells whether a candidate's timings can be trusted, or the machine was too busy."""

import contextlib
import dataclasses
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy


@dataclasses.dataclass(frozen=True)
class Turn:
    """One candidate's calls in one round."""

    latencies: Sequence[float]
    waiting: (
        float  # The longest that one of its threads waited for a CPU, as a fraction of the turn.
    )


def seconds_waited() -> dict[str, float]:
    """Returns how long each thread of this process has been ready to run without getting a CPU."""
    waited = {}
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread may have ended.
            waited[thread.name] = int((thread / "schedstat").read_text().split()[1]) / 1e9
    return waited


def why_unreliable(turns: Sequence[Turn], max_noise: float) -> str | None:
    """Returns what is wrong with the timings, or None if both kinds of noise are small enough."""
    # A steadily busy machine slows every round alike, and some candidates far more than others.
    if (waiting := statistics.median(turn.waiting for turn in turns)) > max_noise:
        return f"a thread waited for a CPU for {waiting:.0%} of the time"
    low, high = numpy.percentile([statistics.median(each.latencies) for each in turns], [25, 75])
    if high > low * (1 + max_noise):
        return f"the middle half of its rounds took from {low * 1e3:.3g} to {high * 1e3:.3g} ms"
    return None
