"""Turns the model's names, which may hold any character, into valid identifiers."""

import keyword
import re
import unicodedata
from collections.abc import Callable, Iterable

from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import MethodSignature


class Scope:
    """Gives out each identifier once, and never a reserved one."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._taken = set(reserved)

    def claim(self, wanted: str) -> str:
        spelling, number = wanted, 0
        while spelling in self._taken:
            number += 1
            spelling = f"{wanted}_{number if number > 1 else ''}"
        self._taken.add(spelling)
        return spelling


def snake_case(name: str) -> str:
    """Returns a lower-case identifier, which avoids nearly all of C's macros."""
    joined = "_".join(re.findall(r"[a-z0-9]+", name.lower()))
    return joined if joined[:1].isalpha() else f"item_{joined}".rstrip("_")


def camel_case(name: str) -> str:
    return "".join(word.capitalize() for word in snake_case(name).split("_"))


def python_name(name: str) -> str:
    """Returns an identifier that never starts with `_`, but may be a keyword."""
    is_plain = name.isidentifier() and unicodedata.is_normalized("NFKC", name)
    return name if is_plain and not name.startswith("_") else snake_case(name)


def python_parameters(
    method: MethodSignature, type_of: Callable[[TreeSpec], str]
) -> tuple[dict[str, str], str]:
    """Returns each parameter's identifier by its name, and the parameter list for a `def`."""
    scope, spellings, declared = Scope([*keyword.kwlist, "self"]), {}, ["self"]
    by_position = sorted(method.parameters, key=lambda x: (x.position is None, x.position or 0))
    required = [index for index, x in enumerate(by_position) if x.tree.kind != "optional"]
    for index, parameter in enumerate(by_position):
        if parameter.position != index and "*" not in declared:
            declared.append("*")
        spellings[parameter.name] = scope.claim(python_name(parameter.name))
        default = " = None" if index > max(required, default=-1) else ""
        declared.append(f"{spellings[parameter.name]}: {type_of(parameter.tree)}{default}")
    return spellings, ", ".join(declared)
