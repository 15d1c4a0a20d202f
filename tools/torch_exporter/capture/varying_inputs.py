"""Finds the numbers that differ between example calls, and the tensors that some leave out."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from torch_artifacts.containers import children_of
from torch_artifacts.limits import PYTREE_DEPTH
from torch_exporter.errors import ExportError
from torch_exporter.model.arguments import Arguments
from torch_exporter.model.user_model import UserModel
from torch_exporter.references.case_selection import USER_CASES_SEED

_SEEDS = 4  # An inputs function may draw a number at random.


def find(model: UserModel, method: str) -> dict[str, type | None]:
    """Returns, by path, `int` or `float` for a number that varies, and None for such a tensor."""
    declared = inspect.signature(getattr(model.module, method)).parameters.values()
    defaults = {each.name: None for each in declared if each.default is None}

    def leaves_of(call: Arguments) -> dict[str, Any]:
        named = call.named(getattr(model.module, method))
        return defaults | dict(x for name, _, value in named for x in _leaves(value, name))

    calls = iter(_calls(model, method))
    first = leaves_of(next(calls))
    found: dict[str, type | None] = {}
    for path, value in (each for call in calls for each in leaves_of(call).items()):
        usual = first.get(path)
        if isinstance(usual, Tensor) and value is None:
            found[path] = None
        elif {type(usual), type(value)} <= {int, float} and repr(usual) != repr(value):
            found[path] = float if float in (type(usual), type(value), found.get(path)) else int
    return found


def _calls(model: UserModel, method: str) -> Iterable[Arguments]:
    larger = {name: min(dim.min + 1, dim.max) for name, dim in model.spec.dims.items()}
    for seed in range(_SEEDS):
        yield model.inputs(method, larger if seed % 2 else model.smallest_sizes, seed)
    with contextlib.suppress(ExportError):  # The actions that compute the cases report this.
        for calls in model.user_cases(USER_CASES_SEED).values():
            yield from (arguments for name, arguments in calls if name == method)


def _leaves(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    kind, parts = children_of(value)
    if kind is None:
        yield path, value
    for key, part in parts.items() if depth < PYTREE_DEPTH else ():
        yield from _leaves(part, f"{path}.{key}", depth + 1)
