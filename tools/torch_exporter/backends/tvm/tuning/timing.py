"""Times calls against each other."""

import statistics
import time
from collections.abc import Callable, Mapping


def median_seconds(
    calls: Mapping[str, Callable[[], object]], *, rounds: int, repeats: int, settling: float = 0
) -> dict[str, float]:
    """The candidates take turns, so that a busy spell of the machine slows them all alike.

    `settling` is the pause before a turn, in which the last candidate's threads stop spinning.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(settling)
            call()  # The caches hold the last candidate's data.
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in samples.items()}
