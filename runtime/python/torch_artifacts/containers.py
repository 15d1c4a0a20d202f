"""Walks pytrees that are made of the model's own container classes."""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.signature import Parameter


def children_of(value: Any) -> tuple[str | None, dict[Any, Any]]:
    """Returns the value's kind of pytree node (None for a leaf), and its children by key."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return "record" if isinstance(value, Mapping) else "dataclass", fields
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if isinstance(value, tuple):
        # Results such as torch.topk's have field names without being named tuples.
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        if names:
            return "namedtuple", dict(zip(names, value, strict=True))
        return "tuple", dict(enumerate(value))
    return ("list", dict(enumerate(value))) if isinstance(value, list) else (None, {})


def with_inputs(
    arguments: Any, parameters: Sequence[Parameter], inputs: Iterable[torch.Tensor]
) -> Any:
    """Returns a copy of a call's (args, kwargs) that holds these flat inputs."""
    nodes = (node for each in parameters for node in each.tree.leaves())
    next_input = iter(inputs).__next__
    return map_leaves(arguments, lambda _: next(nodes).build(next_input))


def map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a copy of the pytree with `change` applied to each leaf."""
    kind, parts = children_of(value)
    if kind is None:
        return change(value)
    parts = {key: map_leaves(part, change) for key, part in parts.items()}
    if kind == "record" or (kind == "namedtuple" and hasattr(value, "_fields")):
        return type(value)(**parts)
    if kind in ("tuple", "list", "namedtuple"):
        return type(value)(list(parts.values()))
    if kind == "dict":
        return parts
    # Copy a dataclass, since the constructor would run __post_init__ on these values a second time.
    value = copy.copy(value)
    for key, part in parts.items():
        object.__setattr__(value, key, part)
    return value
