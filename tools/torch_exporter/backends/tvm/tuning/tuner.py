"""Shares the trials out among a model's tasks, and keeps what beats the default schedule."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch_exporter.backends.tvm.codegen.module import target
from torch_exporter.backends.tvm.schedules import Schedule, Task
from torch_exporter.backends.tvm.tuning import search
from torch_exporter.backends.tvm.tuning.bench import Bench, Run, require_same_result
from torch_exporter.backends.tvm.tuning.timing import median_seconds
from torch_exporter.backends.tvm.tuning_log import Entry, TuningLog

LEAST_SPEEDUP = 1.03  # Less is within the noise of a measurement.
_SECONDS_PER_TURN = 0.004
_TRIAL_ROUNDS, _CONFIRMING_ROUNDS = 8, 40


class _Contest:
    """Between the schedules of one task. Each is timed beside the default, never alone."""

    def __init__(self, task: Task, entry: Entry, bench: Bench, model: Any, cpu: str) -> None:
        self.task, self.entry, self._bench = task, entry, bench
        self._default = bench.build(task, task.default)
        self._best = bench.build(task, entry.schedule) if entry.schedule else self._default
        self.seconds = median_seconds({"": self._default}, rounds=3, repeats=3)[""]
        self._search = search.Search(task, entry.schedule or task.default, model, target(cpu))
        # The log does not say which schedules earlier runs tried.
        self._untried = search.size_of_space(task)
        self.is_over = False

    def batch(self, most: int) -> Iterator[None]:
        """Yields after each trial."""
        schedules, times = self._search.propose()[:most], []
        for schedule in schedules:
            times.append(self.seconds / self._try(schedule))
            self.entry.trials += 1
            yield
        self._search.learn(times)
        self._untried -= len(schedules)
        self.is_over = not schedules or not self._untried

    def _try(self, schedule: Schedule) -> float:
        """Returns its speed-up."""
        if schedule == self.task.default:
            return 1
        run = self._bench.build(self.task, schedule)
        require_same_result(self.task, schedule, run, self._default)
        speedup, best = self._speedups(run, _TRIAL_ROUNDS)
        if speedup > max(best, LEAST_SPEEDUP):
            # Among many trials, the fastest is also the luckiest.
            speedup, best = self._speedups(run, _CONFIRMING_ROUNDS)
            if speedup > max(best, LEAST_SPEEDUP):
                self._best = run
                self.entry.schedule, self.entry.speedup = schedule, round(speedup, 2)
        return speedup

    def _speedups(self, run: Run, rounds: int) -> tuple[float, float]:
        """Of this schedule, and of the best so far."""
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
    bench: Bench,
    trials: int,
    after_trial: Callable[[], None],
) -> None:
    """Until the log holds that many trials, or no schedule is left to try."""
    if trials_in(log) >= trials:
        return
    model = search.cost_model(tasks)
    contests = [
        _Contest(task, log.tasks[name], bench, model, log.cpu) for name, task in tasks.items()
    ]

    def need(contest: _Contest) -> float:
        return contest.seconds * contest.task.uses / (contest.entry.trials + search.BATCH)

    while (left := trials - trials_in(log)) > 0:
        contest = max((each for each in contests if not each.is_over), key=need, default=None)
        if not contest:
            return
        for _ in contest.batch(left):
            after_trial()
