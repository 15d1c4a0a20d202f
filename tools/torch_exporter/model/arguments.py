"""Describes the pytrees that a model takes and returns, and replaces the tensors in them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import numpy
import torch

from torch_artifacts import limits
from torch_artifacts.arguments import flatten_arguments
from torch_artifacts.containers import children_of, map_leaves, with_inputs
from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import MethodSignature, Parameter
from torch_artifacts.tensors import from_array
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

    def named(self, method: Callable[..., Any]) -> list[tuple[str, int | None, Any]]:
        """Returns each argument with its parameter's name and position."""
        declared = inspect.signature(method).parameters.values()
        named = [each for each in declared if each.kind <= each.POSITIONAL_OR_KEYWORD]
        positions = {each.name: index for index, each in enumerate(named)}
        names = [*positions, *(f"arg{index}" for index in range(len(named), len(self.args)))]
        given: list[tuple[str, int | None, Any]]
        given = [(names[index], index, value) for index, value in enumerate(self.args)]
        return given + [(name, positions.get(name), value) for name, value in self.kwargs.items()]

    def describe(
        self, method: Callable[..., Any], varying: Mapping[str, type | None] = {}
    ) -> tuple[tuple[Parameter, ...], dict[str, torch.Tensor]]:
        """Returns the parameters that these arguments fill, and their tensors by name.

        `varying` has, by path, the type of each number that varies and None for an optional tensor.
        """
        tensors: dict[str, Any] = {}
        parameters = tuple(
            Parameter(name, position, describe(value, name, tensors, varying))
            for name, position, value in self.named(method)
        )
        return parameters, tensors

    def flatten(self, method: MethodSignature) -> list[Any]:
        """Returns the method's flat inputs. Raises InputError if the structure differs."""
        leaves = flatten_arguments(method, self.args, self.kwargs)
        return [
            from_array(spec, x)
            if isinstance(x, numpy.ndarray) and (not x.ndim or spec.is_absent(x.shape))
            else x
            for spec, x in zip(method.inputs, leaves, strict=True)
        ]

    def with_inputs(self, method: MethodSignature, inputs: Iterable[torch.Tensor]) -> "Arguments":
        """Returns the same pytrees, in the model's own classes, around these flat inputs."""
        return Arguments(*with_inputs((self.args, self.kwargs), method.parameters, inputs))

    def copy(self, case_limits: CaseLimits) -> "Arguments":
        leaves: dict[str, Any] = {}
        for name, value in (*enumerate(self.args), *self.kwargs.items()):
            describe(value, str(name), leaves)
        case_limits.count_call(sum(each.nbytes for each in leaves.values()))

        def copied(leaf: Any) -> Any:
            return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf

        return Arguments(*map_leaves((self.args, self.kwargs), copied))


def describe(
    value: Any,
    path: str,
    leaves: dict[str, Any],
    varying: Mapping[str, type | None] = {},
    depth: int = 0,
) -> TreeSpec:
    """Returns a pytree's structure, and adds its tensors and symbolic numbers to `leaves`."""
    if isinstance(value, (torch.Tensor, *_SYMBOLIC)):
        if path in leaves:
            raise ExportError(f"two tensors would both be named '{path}'. Rename a key.")
        leaves[path] = value
        of_tensor = "optional" if path in varying else "tensor"
        return TreeSpec(of_tensor if isinstance(value, torch.Tensor) else "number")
    if varying.get(path) and type(value) in (int, float):
        leaves[path] = torch.tensor(
            value, dtype=torch.int64 if varying[path] is int else torch.float64
        )
        return TreeSpec("number")
    if value is None or type(value) in (bool, int, float, str):
        return TreeSpec("constant", value=value)
    if any(
        each.__name__ == "Cache" and each.__module__.startswith("transformers.")
        for each in type(value).__mro__
    ):
        raise ExportError(
            f"'{path}' is a {type(value).__name__}, one of the caches of transformers, which an "
            "artifact cannot take or return. Set `use_cache=False` in the model's config or call, "
            "or keep the cache's tensors in buffers, as state."
        )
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
    items = tuple(
        describe(part, f"{path}.{key}", leaves, varying, depth + 1) for key, part in parts.items()
    )
    if kind in ("tuple", "list"):
        return TreeSpec(kind, items)
    return TreeSpec(kind, items, tuple(parts), "" if kind == "dict" else type(value).__name__)
