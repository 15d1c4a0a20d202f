"""Shares the trials out among a model's tasks, and keeps what beats the default schedule."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch_kernels.ir.schedules import Schedule, Task
from torch_kernels.tuning import search
from torch_kernels.tuning.benchmark import Benchmark, Run, median_seconds, require_same_result
from torch_kernels.tuning.log import Entry, TuningLog

LEAST_SPEEDUP = 1.03  # Less is within the noise of a measurement.
_SECONDS_PER_TURN = 0.004
_TRIAL_ROUNDS, _CONFIRMING_ROUNDS = 8, 40


class _TaskTuner:
    """Tunes one task. Each schedule is timed beside the default one, never alone."""

    def __init__(self, task: Task, entry: Entry, benchmark: Benchmark, model: Any) -> None:
        self.task, self.entry, self._benchmark = task, entry, benchmark
        self._default = benchmark.build(task, task.default)
        self._best = benchmark.build(task, entry.schedule) if entry.schedule else self._default
        self.seconds = median_seconds({"": self._default}, rounds=3, repeats=3)[""]
        self._search = search.Search(
            task, entry.schedule or task.default, model, benchmark.target.tvm_target
        )
        # The log does not say which schedules earlier runs tried.
        self._untried = math.prod(map(len, task.searched.values()))
        self.is_exhausted = False

    def batch(self, most: int, after_trial: Callable[[], None]) -> None:
        """Runs at most that many trials, and teaches the cost model their times."""
        schedules, times = self._search.propose()[:most], []
        for schedule in schedules:
            times.append(self.seconds / self._try(schedule))
            self.entry.trials += 1
            after_trial()
        self._search.learn(times)
        self._untried -= len(schedules)
        self.is_exhausted = not schedules or not self._untried

    def _try(self, schedule: Schedule) -> float:
        """Times a schedule, keeps it if it is the best so far, and returns its speed-up."""
        if schedule == self.task.default:
            return 1
        run = self._benchmark.build(self.task, schedule)
        require_same_result(self.task, schedule, run, self._default)
        speedup, best = self._speedups(run, _TRIAL_ROUNDS)
        if speedup > max(best, LEAST_SPEEDUP):
            # The fastest of many trials is also the luckiest, so it is timed again.
            speedup, best = self._speedups(run, _CONFIRMING_ROUNDS)
            if speedup > max(best, LEAST_SPEEDUP):
                self._best = run
                self.entry.schedule, self.entry.speedup = schedule, round(speedup, 2)
        return speedup

    def _speedups(self, run: Run, rounds: int) -> tuple[float, float]:
        """Returns the speed-ups over the default of this schedule, and of the best so far."""
        calls = {"default": self._default, "new": run}
        if self.entry.schedule:
            calls["best"] = self._best
        repeats = max(round(_SECONDS_PER_TURN / self.seconds), 1)
        times = median_seconds(calls, rounds=rounds, repeats=repeats)
        default = times["default"]
        return default / times["new"], default / times.get("best", default)


def trials_in(log: TuningLog) -> int:
    return sum(entry.trials for entry in log.tasks.values())


def tune(
    log: TuningLog,
    tasks: Mapping[str, Task],
    benchmark: Benchmark,
    trials: int,
    after_trial: Callable[[], None],
) -> None:
    """Runs trials until the log holds that many, or until no schedule is left to try."""
    if trials_in(log) >= trials:
        return
    model = search.cost_model(tasks)
    tuners = [_TaskTuner(task, log.tasks[name], benchmark, model) for name, task in tasks.items()]

    def priority(tuner: _TaskTuner) -> float:
        return tuner.seconds * tuner.task.uses / (tuner.entry.trials + search.BATCH)

    while (left := trials - trials_in(log)) > 0:
        tuner = max((each for each in tuners if not each.is_exhausted), key=priority, default=None)
        if not tuner:
            return
        tuner.batch(left, after_trial)
