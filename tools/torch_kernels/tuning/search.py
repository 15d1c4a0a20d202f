"""MetaSchedule's evolutionary search and cost model, over the knobs of our kernels.

MetaSchedule's own rules transform loops, but ours are generated already scheduled. So a trace here
only samples each knob, and records the value as an annotation on an empty block.
"""

import random
import sys
import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy
import tvm
from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule

from torch_kernels.ir.schedules import Schedule, Task

# A context imports this for rules that we do not use, and that takes 20 seconds.
sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType("tensor_intrin"))

BATCH = 6
_BLOCK = "root"


def _schedule_of(candidate: Any) -> dict[str, int]:
    block = candidate.sch.mod["main"].body.block
    return {str(knob): int(value) for knob, value in block.annotations.items()}


@derived_object
class _MutateOneKnob(meta_schedule.mutator.PyMutator):  # type: ignore[misc]
    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: Any) -> Any:
        sampling = random.choice([each for each in trace.insts if each in trace.decisions])
        return trace.with_decision(sampling, random.randrange(len(sampling.attrs[0])), True)

    def clone(self) -> Any:
        return _MutateOneKnob()


@derived_object
class _Features(meta_schedule.feature_extractor.PyFeatureExtractor):  # type: ignore[misc]
    """Describes a candidate by its knobs and its result's size, so that tasks inform each other."""

    def __init__(self, tasks: Mapping[str, Task]) -> None:
        self.tasks = tasks

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        task = self.tasks[context.task_name]
        knobs = sorted({knob for each in self.tasks.values() for knob in each.choices})
        sizes = [
            list(self.tasks).index(task.name),
            *[0, 0, 0, *map(task.ranges.typical, task.result.shape)][-4:],
        ]
        rows = [
            sizes + [each.get(knob, -1) for knob in knobs] for each in map(_schedule_of, candidates)
        ]
        return [tvm.runtime.tensor(numpy.array([row], dtype="float32")) for row in rows]


def cost_model(tasks: Mapping[str, Task]) -> Any:
    return meta_schedule.cost_model.XGBModel(
        extractor=_Features(tasks), num_warmup_samples=2 * BATCH, num_tuning_cores=1
    )


class Search:
    """Proposes schedules for one task, each only once."""

    def __init__(self, task: Task, start: Schedule, model: Any, target: Any) -> None:
        def sample(schedule: Any) -> None:
            block = schedule.get_sblock(_BLOCK)
            for knob, values in task.searched.items():
                # Most good schedules differ from the best one so far in a knob or two.
                odds = [max(len(values) - 1, 1) if each == start[knob] else 1 for each in values]
                value = schedule.sample_categorical(values, [each / sum(odds) for each in odds])
                schedule.annotate(block, knob, value)

        empty = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], _BLOCK, tirx.Evaluate(0)))
        module = tvm.IRModule({"main": tirx.PrimFunc([], empty).with_attr("task", task.name)})
        self._context = meta_schedule.TuneContext(
            module,
            target=target,
            space_generator=meta_schedule.space_generator.ScheduleFn(
                sample, sch_rules=[], postprocs=[], mutator_probs={_MutateOneKnob(): 1.0}
            ),
            search_strategy=meta_schedule.search_strategy.EvolutionarySearch(
                population_size=64, init_min_unmeasured=1, genetic_num_iters=2, eps_greedy=0.34
            ),
            task_name=task.name,
            num_threads=1,
        )
        self._model, self._database = model, meta_schedule.database.MemoryDatabase()
        self._workload = self._database.commit_workload(module)
        self._context.pre_tuning(2**30, BATCH, database=self._database, cost_model=model)
        self._proposed: list[Any] = []

    def propose(self) -> list[Schedule]:
        """Returns a batch of new schedules, which is empty once it finds no more."""
        self._proposed = list(self._context.generate_measure_candidates() or [])
        return list(map(_schedule_of, self._proposed))

    def learn(self, seconds: Sequence[float]) -> None:
        """Updates the cost model with the times of the first `len(seconds)` proposals."""
        candidates = self._proposed[: len(seconds)]
        results = [meta_schedule.runner.RunnerResult([each], None) for each in seconds]
        for candidate, each in zip(candidates, seconds, strict=True):
            record = meta_schedule.database.TuningRecord(
                candidate.sch.trace, self._workload, [each]
            )
            self._database.commit_tuning_record(record)
        self._model.update(self._context, candidates, results)
        self._context.notify_runner_results(candidates, results)
