"""What can be chosen about a kernel, and who chooses: a rule of thumb, or a tuning log."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch_exporter.errors import ExportError

Schedule = Mapping[str, int]  # A value for each knob.


@dataclasses.dataclass(frozen=True)
class Machine:
    lanes: int  # Of float32, in a vector register.
    registers: int
    is_gpu: bool = False
    multiplies_bytes: bool = False
    has_vnni: bool = False  # Then one instruction multiplies them and adds up.


MACHINES = {
    "x86-64": Machine(4, 16),
    "x86-64-v2": Machine(4, 16),
    "x86-64-v3": Machine(8, 16, multiplies_bytes=True),
    "x86-64-v4": Machine(16, 32, multiplies_bytes=True),
    "x86-64-v4-vnni": Machine(16, 32, multiplies_bytes=True, has_vnni=True),
    "armv8-a": Machine(4, 32),
    "cuda": Machine(1, 255, is_gpu=True),
}


@dataclasses.dataclass(frozen=True)
class Options:
    """The rule's `options`, and those of its attributes that change kernels."""

    winograd: int = 2  # The largest tile.
    precision: str | None = None
    quantize: str | None = None

    @classmethod
    def parse(cls, options: Mapping[str, Any], settings: Mapping[str, Any]) -> "Options":
        for key, value in options.items():
            if key != "winograd":
                raise ExportError(f"`options` has '{key}', but tvm_module knows only 'winograd'.")
            if value not in (0, 2, 4):
                raise ExportError(f"`options` has winograd = {value!r}. It must be 0, 2 or 4.")
        winograd = int(options.get("winograd", cls.winograd))
        return cls(winograd, settings.get("precision"), settings.get("quantize"))


@dataclasses.dataclass
class Task:
    """An operator at one size. Every use of it in a model shares one schedule."""

    operator: Any
    result: Any
    args: Sequence[Any]  # Descriptions stand in for tensors.
    kwargs: Mapping[str, Any]
    choices: Mapping[str, Sequence[int]] = dataclasses.field(default_factory=dict)
    default: Schedule = dataclasses.field(default_factory=dict)
    uses: int = 0

    @property
    def name(self) -> str:
        named = [f"{name}={value}" for name, value in self.kwargs.items()]
        return f"{self.operator}({', '.join([*map(str, self.args), *named])})"

    def allows(self, schedule: Schedule) -> bool:
        return schedule.keys() == self.choices.keys() and all(
            value in self.choices[knob] for knob, value in schedule.items()
        )


class Scheduler:
    def __init__(self, machine: str, options: Options, tuned: Mapping[str, Schedule]) -> None:
        self.machine, self.options = MACHINES[machine], options
        if options.quantize and not self.machine.multiplies_bytes:
            raise ExportError(
                f"`quantize` is for x86-64-v3 and higher levels, but the target is {machine}. "
                "Leave it out, or use `precision` or another back end."
            )
        self.tasks: dict[str, Task] = {}
        self.at_hand: Callable[[], Task] | None = None  # Set for each operator that is translated.
        self._tuned = tuned

    def choose(self, choices: Mapping[str, Sequence[int]], default: Schedule) -> Schedule:
        """For the operator at hand, which may ask once."""
        assert self.at_hand
        task = self.at_hand()
        task = self.tasks.setdefault(task.name, task)
        task.choices = {knob: sorted({*each, default[knob]}) for knob, each in choices.items()}
        task.default = default
        task.uses += 1
        self.at_hand = None
        tuned = self._tuned.get(task.name)
        # The log's reader reports one that is not allowed, once all tasks are known.
        return tuned if tuned and task.allows(tuned) else default
