"""The table of operators."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from torch_exporter.backends.tvm.codegen.sizes import Size

aten, prims = torch.ops.aten, torch.ops.prims


@dataclasses.dataclass(frozen=True)
class Result:
    """What torch says that an operator returns, or returns first."""

    shape: tuple[Size, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]  # Takes a Method and a Result, then the operator's arguments.
    is_pointwise: bool  # Whether it can run inside the nest that yields its operand.


class Unsupported(Exception):
    """Says which use of the operator is."""


_F = TypeVar("_F", bound=Callable[..., Any])
_LOWERINGS: dict[Any, Lowering] = {}


def lowers(*operators: Any, pointwise: bool = False) -> Callable[[_F], _F]:
    """Each operator is one overload, or stands for all of them."""

    def register(function: _F) -> _F:
        _LOWERINGS.update(dict.fromkeys(operators, Lowering(function, pointwise)))
        return function

    return register


def lowering_of(operator: Any) -> Lowering | None:
    return _LOWERINGS.get(operator) or _LOWERINGS.get(getattr(operator, "overloadpacket", None))


def axis_of(dim: int, rank: int) -> int:
    return dim % max(rank, 1)
