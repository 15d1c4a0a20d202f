"""A kernel's tunable parameters (knobs), and their values: from a heuristic, or a tuning log."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch.utils import _pytree as pytree

from torch_artifacts.signature import dtype_name
from torch_kernels.errors import KernelError
from torch_kernels.ir.sizes import Ranges, Size

if TYPE_CHECKING:
    from torch_kernels.ir.target import Target

Schedule = Mapping[str, int]  # A value for each knob.
Choices = Mapping[str, Sequence[int]]


@dataclasses.dataclass(frozen=True)
class Options:
    """The rule's `options`, and those of its attributes that change kernels."""

    winograd: int = 4  # The largest Winograd tile to use.
    precision: str | None = None
    quantize: str | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], settings: Mapping[str, Any]) -> "Options":
        for key, value in options.items():
            if key != "winograd":
                raise KernelError(f"`options` has '{key}', but tvm_module knows only 'winograd'.")
            if value not in (0, 2, 4):
                raise KernelError(f"`options` has winograd = {value!r}. It must be 0, 2 or 4.")
        winograd = int(options.get("winograd", cls.winograd))
        return cls(winograd, settings.get("precision"), settings.get("quantize"))


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """Describes a tensor argument of a task. Its text is part of the task's key in logs."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    is_weight: bool

    def __str__(self) -> str:
        kind = "weight " if self.is_weight else ""
        return f"{kind}{dtype_name(self.dtype)}{list(self.shape)}"

    def typical(self, ranges: Ranges) -> "TensorInfo":
        return dataclasses.replace(self, shape=tuple(map(ranges.typical, self.shape)))


@dataclasses.dataclass
class Task:
    """An operator at one typical size. Every use of it in a model shares one schedule."""

    operator: Any
    result: Any
    args: Sequence[Any]  # Each tensor is a TensorInfo.
    kwargs: Mapping[str, Any]
    ranges: Ranges
    keeps_float: bool  # Whether `keep_float` exempts it from `quantize`.
    choices: Choices = dataclasses.field(default_factory=dict)
    searched: Choices = dataclasses.field(default_factory=dict)  # Those that tuning tries.
    default: Schedule = dataclasses.field(default_factory=dict)
    uses: int = 0

    @property
    def name(self) -> str:
        def text(argument: Any) -> str:
            typical = pytree.tree_map_only(sympy.Basic, self._typical, argument)
            return str(typical.typical(self.ranges) if isinstance(typical, TensorInfo) else typical)

        named = [f"{name}={text(value)}" for name, value in self.kwargs.items()]
        arguments = ", ".join([*map(text, self.args), *named])
        return f"{self.operator}({arguments}){' in float' * self.keeps_float}"

    def _typical(self, number: Any) -> Any:
        return self.ranges.typical(number) if number.is_integer else "varying"

    def allows(self, schedule: Schedule) -> bool:
        return schedule.keys() == self.choices.keys() and all(
            value in self.choices[knob] for knob, value in schedule.items()
        )


class Scheduler:
    """Chooses the schedules for one target, and records each tunable task that it meets."""

    def __init__(self, target: "Target", options: Options, tuned: Mapping[str, Schedule]) -> None:
        self.target, self.options = target, options
        if options.quantize and not target.supports_int8:
            raise KernelError(
                f"`quantize` is for x86-64-v3 and higher levels, but the target is {target.name}. "
                "Leave it out, or use `precision` or another back end."
            )
        self.tasks: dict[str, Task] = {}
        self.current_task: Callable[[], Task] | None = None  # `lower_operator` sets it.
        self._tuned = tuned

    def choose(
        self, choices: Choices, default: Schedule, *, searched: Choices | None = None
    ) -> Schedule:
        """Returns the current operator's tuned schedule, or else `default`.

        A log may hold any of `choices`. `searched` limits the values that tuning tries for a knob.
        """
        assert self.current_task
        task = self.current_task()
        task = self.tasks.setdefault(task.name, task)
        task.choices = {knob: sorted({*each, default[knob]}) for knob, each in choices.items()}
        task.searched = {**task.choices, **(searched or {})}
        task.default = default
        task.uses += 1
        tuned = self._tuned.get(task.name)
        # TuningLog.task_mismatch reports an invalid schedule, once all tasks are known.
        return tuned if tuned and task.allows(tuned) else default
