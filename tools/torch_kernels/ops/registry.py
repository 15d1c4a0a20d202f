"""The table that maps each operator to the function that lowers it."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

from torch_kernels.errors import Unsupported
from torch_kernels.ir import Method, Result, Value
from torch_kernels.ir.schedules import Task, TensorInfo
from torch_kernels.ir.sizes import Ranges

aten, prims = torch.ops.aten, torch.ops.prims


@dataclasses.dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]  # Takes a Method and a Result, then the operator's arguments.
    is_pointwise: bool  # Whether it can be the epilogue of its operand's loop nest.
    stores_input: bool  # Whether it decides itself how its first operand's loop nest is stored.


_F = TypeVar("_F", bound=Callable[..., Any])
_LOWERINGS: dict[Any, Lowering] = {}


def lowers(
    *operators: Any, pointwise: bool = False, stores_input: bool = False
) -> Callable[[_F], _F]:
    """Registers a lowering. Each operator is one overload, or a packet for all its overloads."""

    def register(function: _F) -> _F:
        _LOWERINGS.update(dict.fromkeys(operators, Lowering(function, pointwise, stores_input)))
        return function

    return register


def lowering_of(operator: Any) -> Lowering | None:
    return _LOWERINGS.get(operator) or _LOWERINGS.get(getattr(operator, "overloadpacket", None))


def axis_of(dim: int, rank: int) -> int:
    """Returns the axis for ATen's `dim`, which may be negative. A scalar has axis 0."""
    return dim % max(rank, 1)


def lower_operator(
    method: Method, operator: Any, out: Result | None, args: Any, kwargs: Any
) -> Any:
    """Adds an operator to the method, and returns its results. Raises Unsupported if it cannot."""
    lowering = lowering_of(operator)
    if not lowering:
        raise Unsupported
    if not lowering.is_pointwise:
        pytree.tree_map_only(Value, method.readable, (args[lowering.stores_input :], kwargs))

    def describe(value: Value) -> TensorInfo:
        return TensorInfo(value.shape, value.dtype, tuple(method.order(value)), value.is_weight)

    method.operator = operator.overloadpacket.__name__.strip("_")
    method.scheduler.current_task = lambda: Task(
        operator,
        out,
        pytree.tree_map_only(Value, describe, args),
        pytree.tree_map_only(Value, describe, kwargs),
        Ranges(method.ranges.symbols),
        method.keeps_float(method.submodule),
    )
    return lowering.function(method, out, *args, **kwargs)
