"""A common form for what profilers record, with totals by operator and export to a trace."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch_report.results import OperatorTime

CALL = "(between operators)"  # The name of a span that covers one whole call.


@dataclasses.dataclass(frozen=True)
class Span:
    """A time interval in nanoseconds. Two spans on one track are either disjoint or nested."""

    name: str
    start: int
    end: int
    device: str = "cpu"
    track: int = 0  # A thread or a stream.


def by_operator(spans: Sequence[Span], calls: int) -> list[OperatorTime]:
    """Returns each operator's self time per call, the slowest first."""
    self_time: collections.Counter[tuple[str, str]] = collections.Counter()
    stacks: dict[tuple[str, int], list[Span]] = collections.defaultdict(list)
    for span in _in_order(spans):
        stack = stacks[span.device, span.track]
        while stack and stack[-1].end <= span.start:
            stack.pop()
        if stack:
            self_time[stack[-1].name, span.device] -= min(span.end, stack[-1].end) - span.start
        self_time[span.name, span.device] += span.end - span.start
        stack.append(span)
    uses = collections.Counter((span.name, span.device) for span in spans)
    return [
        OperatorTime(*key, uses[key] / calls, nanoseconds / calls / 1e9)
        for key, nanoseconds in self_time.most_common()
        if nanoseconds or key[0] != CALL  # XNNPACK counts whole microseconds, so keep its zeros.
    ]


def trace(recordings: Mapping[str, Sequence[Span]]) -> dict[str, Any]:
    """Returns a trace in Chrome's format, where each recording is a process that starts at 0."""
    events: list[dict[str, Any]] = []
    for process, (title, spans) in enumerate(recordings.items(), 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": title}})
        zero = min((span.start for span in spans), default=0)
        tracks = sorted({(span.device, span.track) for span in spans})
        ids = {
            track: {"pid": process, "tid": process * 1000 + number}
            for number, track in enumerate(tracks)
        }
        events += [
            {"ph": "M", "name": "thread_name", "args": {"name": device}, **track_ids}
            for (device, _), track_ids in ids.items()
        ]
        for span in _in_order(spans):
            name = "call" if span.name == CALL else span.name
            interval = {"ts": (span.start - zero) / 1e3, "dur": (span.end - span.start) / 1e3}
            events.append({"ph": "X", "name": name, **interval, **ids[span.device, span.track]})
    return {"traceEvents": events}


def _in_order(spans: Sequence[Span]) -> list[Span]:
    return sorted(spans, key=lambda span: (span.start, -span.end, span.name != CALL))
