"""Times calls against each other."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(
    calls: Mapping[str, Callable[[], object]], *, rounds: int, repeats: int
) -> dict[str, float]:
    """Returns each call's median time. They take turns, so that machine noise affects all alike."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()  # This warms the caches, which hold the last candidate's data.
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}
