"""The one error that lists everything in a model which a back end cannot compile.

A compiler never sees the model's source, so that editing a comment compiles nothing again. Under
Bazel it therefore records its blockers, and the `explain` command adds the source lines to them.
"""

import json
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from torch_exporter.errors import ExportError

RECORD = "blockers.json"  # In the folder of code.
_MAX_LISTED = 40
_ADVICE = (
    "torch_aot_library and torch_package run such operators with PyTorch's own kernels. Use one of "
    "those, or write these parts with other operators."
)


class Blocker(NamedTuple):
    operator: str  # As the captured graph names it.
    submodule: str
    detail: str = ""  # Words to follow the operator's name, such as "on torch.complex64".


class Blocked(ExportError):
    def __init__(self, title: str, blockers: Iterable[Blocker], advice: str = _ADVICE) -> None:
        self.title, self.blockers, self.advice = title, list(dict.fromkeys(blockers)), advice
        super().__init__(self.message({}))

    def message(self, source_lines: Mapping[str, Sequence[str]]) -> str:
        """Returns the report. Blockers that differ only in their submodule are listed together."""
        groups: dict[tuple[str, ...], list[str]] = {}
        for operator, submodule, detail in self.blockers:
            lines = source_lines.get(source_key(operator, submodule), ())
            groups.setdefault((f"{operator} {detail}".rstrip(), *lines), []).append(submodule)
        entries = [_entry(names, *key) for key, names in groups.items()]
        if len(entries) > _MAX_LISTED:
            entries[_MAX_LISTED:] = [f"  and {len(entries) - _MAX_LISTED} more"]
        return "\n".join([f"{self.title}:", *entries, self.advice])

    def write(self, path: Path) -> None:
        path.write_text(json.dumps([self.title, self.blockers, self.advice]))

    @classmethod
    def read(cls, path: Path) -> "Blocked":
        title, blockers, advice = json.loads(path.read_bytes())
        return cls(title, (Blocker(*each) for each in blockers), advice)


def source_key(operator: str, submodule: str) -> str:
    return f"{operator} in {submodule}"


def _entry(submodules: Sequence[str], what: str, *lines: str) -> str:
    more = f" and {len(submodules) - 1} more" if len(submodules) > 1 else ""
    place = f" (in submodule '{submodules[0]}'{more})" if submodules[0] else ""
    return textwrap.indent("\n".join([what + place, *lines]), "  ")
