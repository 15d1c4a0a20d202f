"""Looks into nested values in the model's own classes, and swaps their tensors."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch


def parts_of(value: Any) -> tuple[str | None, dict[Any, Any]]:
    """The value's kind of Nest, or None if it is no container; and its parts by key."""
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


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    kind, parts = parts_of(value)
    parts = {key: map_tensors(part, change) for key, part in parts.items()}
    if kind == "namedtuple" and hasattr(value, "_fields"):
        return type(value)(**parts)
    if kind in ("tuple", "list", "namedtuple"):
        return type(value)(list(parts.values()))
    if kind == "record":
        return type(value)(**parts)
    if kind == "dict":
        return parts
    if kind == "dataclass":
        # Not built anew, since __post_init__ has run on these values already.
        value = copy.copy(value)
        for key, part in parts.items():
            object.__setattr__(value, key, part)
    return value
