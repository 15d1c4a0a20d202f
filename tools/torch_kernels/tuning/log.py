"""The file of tuned schedules that `.tune` writes and a build replays.

docs/reference/formats.md describes it.
"""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch_artifacts.limits import parse_json
from torch_kernels.errors import KernelError
from torch_kernels.ir.schedules import Options, Schedule, Task

FORMAT_VERSION = 1


@dataclasses.dataclass
class Entry:
    trials: int = 0
    schedule: Schedule | None = None  # None until one beats the default.
    speedup: float | None = None

    def __post_init__(self) -> None:
        numbers = [self.trials, *({} if self.schedule is None else self.schedule).values()]
        if any(type(each) is not int for each in numbers):
            raise ValueError(f"a task has {vars(self)}")

    def is_valid_for(self, task: Task) -> bool:
        return self.schedule is None or task.allows(self.schedule)


@dataclasses.dataclass
class TuningLog:
    cpu: str
    options: Options
    tasks: dict[str, Entry] = dataclasses.field(default_factory=dict)
    is_fused: bool = True  # Whether the tasks are the model's operators after `fuse_operators`.

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = parse_json(path.read_bytes())
            if content["format_version"] != FORMAT_VERSION:
                raise KernelError(
                    f"{path} has format version {content['format_version']!r}, but this release "
                    f"reads version {FORMAT_VERSION}. Upgrade rules_torch_export."
                )
            tasks = {name: Entry(**entry) for name, entry in content["tasks"].items()}
            options = Options(**content["options"])
            if type(options.winograd) is not int:
                raise ValueError(f"its winograd is {options.winograd!r}")
            return cls(content["cpu"], options, tasks, bool(content.get("is_fused")))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise KernelError(
                f"{path} is damaged, or is not a tuning log ({type(error).__name__}: {error}). "
                "Restore it, or delete it and tune again."
            ) from None

    def write(self, path: Path) -> None:
        """Replaces the file atomically, so that an interruption leaves the earlier one whole."""
        content: dict[str, Any] = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        partial.replace(path)

    def schedules(self) -> dict[str, Schedule]:
        return {name: entry.schedule for name, entry in self.tasks.items() if entry.schedule}

    def target_mismatch(self, cpus: Sequence[str], options: Options) -> str | None:
        """Returns why the log is for none of these CPUs or for other options, or None if not."""
        if self.cpu not in cpus:
            return f"it was made for the CPU {self.cpu}, and the target is {' or '.join(cpus)}"
        # Schedules stay valid if larger Winograd tiles are allowed.
        allowed = dataclasses.replace(
            self.options, winograd=max(self.options.winograd, options.winograd)
        )
        if allowed != options:
            return f"it was made with the options {vars(self.options)}, not {vars(options)}"
        return None

    def task_mismatch(self, tasks: Mapping[str, Task]) -> str | None:
        """Returns why the log does not fit the model's tasks, or None if it does."""
        missing = [name for name in tasks if name not in self.tasks]
        unused = [name for name in self.tasks if name not in tasks]
        if missing or unused:
            lines = [f"\n  it lacks {name}" for name in missing[:1]]
            lines += [f"\n  the model lacks {name}" for name in unused[:1]]
            return "it was made for other shapes or operators. For example:" + "".join(lines)
        for name, task in tasks.items():
            if not self.tasks[name].is_valid_for(task):
                return f"{self.tasks[name].schedule} is not a schedule for {name}"
        return None
