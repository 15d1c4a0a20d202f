"""The table of shared decompositions, and the helpers that they have in common."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_exporter.capture.bounds import upper_bound

aten = torch.ops.aten
TABLE: dict[Any, Callable[..., Any]] = {}
_F = TypeVar("_F", bound=Callable[..., Any])
_MAX_LENGTH = 2**31  # Of an axis for which tracing knows no bound.


def decomposes(*operators: Any, table: dict[Any, Any] = TABLE) -> Callable[[_F], _F]:
    """Registers a decomposition of these overloads. It may call the one that it replaces."""

    def register(function: _F) -> _F:
        active: list[None] = []

        @functools.wraps(function)
        def unless_recursing(*args: Any, **kwargs: Any) -> Any:
            if active:
                return NotImplemented
            active.append(None)
            try:
                return function(*args, **kwargs)
            finally:
                active.clear()

        table.update(dict.fromkeys(operators, unless_recursing))
        return function

    return register


def bits_of(length: Any) -> int:
    """Returns how many bits the largest value of a length has."""
    largest = upper_bound(length)
    return (_MAX_LENGTH if largest is None else largest).bit_length()


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Returns a view of the vector that broadcasts along that axis of a tensor of that rank."""
    return vector[(..., *[None] * (rank - 1 - axis % rank))]


def shifted(x: Tensor, axis: int, distance: int) -> Tensor:
    """Returns at each position the element that far before it, or else the first."""
    return x.index_select(axis, (torch.arange(x.shape[axis]) - distance).clamp(min=0))


def require(holds: Tensor, message: str) -> None:
    """Fails the call unless every element is true."""
    aten._assert_async.msg(~(~holds).any(), message)
