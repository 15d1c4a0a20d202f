"""Describes the pytrees that a model takes and returns, and replaces the tensors in them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import torch

from torch_artifacts import limits
from torch_artifacts.containers import children_of, map_tensors
from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import Parameter
from torch_exporter.errors import ExportError
from torch_exporter.model.case_limits import CaseLimits

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @classmethod
    def of(cls, inputs: Any) -> Self:
        """Converts what an inputs function returns: a tensor, a tuple or a dict."""
        if isinstance(inputs, torch.Tensor):
            return cls((inputs,), {})
        if isinstance(inputs, Mapping):
            return cls((), dict(inputs))
        if isinstance(inputs, tuple):
            return cls(tuple(inputs), {})
        raise ExportError(
            "inputs must be a tensor, a tuple of positional arguments or a dict of keyword "
            f"arguments, but are a {type(inputs).__name__}."
        )

    def describe(
        self, method: Callable[..., Any]
    ) -> tuple[tuple[Parameter, ...], dict[str, torch.Tensor]]:
        """Returns the parameters that these arguments fill, and their tensors by name."""
        declared = inspect.signature(method).parameters.values()
        named = [each for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
        positions = {each.name: index for index, each in enumerate(named)}
        names = [*positions, *(f"arg{index}" for index in range(len(named), len(self.args)))]
        given: list[tuple[str, int | None, Any]]
        given = [(names[index], index, value) for index, value in enumerate(self.args)]
        given += [(name, positions.get(name), value) for name, value in self.kwargs.items()]
        tensors: dict[str, Any] = {}
        parameters = tuple(
            Parameter(name, position, describe(value, name, tensors))
            for name, position, value in given
        )
        return parameters, tensors

    def with_tensors(self, tensors: Iterable[torch.Tensor]) -> "Arguments":
        """Returns the same pytrees with their tensors replaced, in order."""
        replacements = iter(tensors)
        return Arguments(*map_tensors((self.args, self.kwargs), lambda _: next(replacements)))

    def copy(self, case_limits: CaseLimits) -> "Arguments":
        leaves: dict[str, Any] = {}
        for name, value in (*enumerate(self.args), *self.kwargs.items()):
            describe(value, str(name), leaves)
        tensors = leaves.values()
        case_limits.count_call(sum(each.nbytes for each in tensors))
        return self.with_tensors(each.detach().clone() for each in tensors)


def describe(value: Any, path: str, leaves: dict[str, Any], depth: int = 0) -> TreeSpec:
    """Returns a pytree's structure, and adds its tensors and symbolic numbers to `leaves`."""
    if isinstance(value, (torch.Tensor, *_SYMBOLIC)):
        if path in leaves:
            raise ExportError(f"two tensors would both be named '{path}'. Rename a key.")
        leaves[path] = value
        return TreeSpec("tensor" if isinstance(value, torch.Tensor) else "number")
    if value is None or type(value) in (bool, int, float, str):
        return TreeSpec("constant", value=value)
    kind, parts = children_of(value)
    if kind is None or not all(type(key) in (int, str) for key in parts):
        raise ExportError(
            f"'{path}' is a {type(value).__name__}. Inputs and outputs may hold tensors, numbers, "
            "strings and None, in tuples, lists, dataclasses and dicts with str or int keys."
        )
    if depth == limits.PYTREE_DEPTH:
        raise ExportError(
            f"'{path.partition('.')[0]}' is nested more than {limits.PYTREE_DEPTH} levels deep, or "
            "holds itself. Flatten it."
        )
    items = tuple(describe(part, f"{path}.{key}", leaves, depth + 1) for key, part in parts.items())
    if kind in ("tuple", "list"):
        return TreeSpec(kind, items)
    return TreeSpec(kind, items, tuple(parts), "" if kind == "dict" else type(value).__name__)
