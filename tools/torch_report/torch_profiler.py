"""Records calls with torch's profiler, the default for every candidate."""

from collections.abc import Callable
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from torch_report.spans import CALL, Span


def record(
    call: Callable[[], Any], reset: Callable[[], None], calls: int, device: torch.device
) -> list[Span]:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device.type == "cuda")]
    synchronize = torch.get_device_module(device).synchronize  # On the CPU it does nothing.
    with torch.profiler.profile(activities=activities) as profiler:
        for _ in range(calls):
            reset()
            synchronize()
            with torch.profiler.record_function(CALL):
                call()
                synchronize()
    spans = [
        Span(
            event.name,
            round(event.time_range.start * 1e3),
            round(event.time_range.end * 1e3),
            event.device_type.name.lower(),
            event.device_resource_id or 0,
        )
        for event in profiler.events()
    ]
    # Drops what was recorded between the calls, while the state was reset.
    call_spans = [each for each in spans if each.name == CALL and each.device == "cpu"]
    return [each for each in spans if any(x.start <= each.start <= x.end for x in call_spans)]
