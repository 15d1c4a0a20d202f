"""Reductions, such as sum, mean, variance and argmax."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torch_kernels.dtypes import compute_dtype, highest, lowest
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Result, Value
from torch_kernels.ir.rows import Combine, Row, Term
from torch_kernels.ops.registry import aten, axis_of, lowers, prims
from torch_kernels.ops.views import reshape

Dims = int | Sequence[int] | None


def axes_of(dims: Dims, rank: int) -> list[int]:
    """Returns the sorted axes that `dims` names. None or an empty list names all of them."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({axis_of(dim, rank) for dim in listed if rank})


def reduce_axes(
    method: Method,
    out: Result,
    x: Value,
    axes: Sequence[int],
    reduce: Callable[[Kernel, Row, Term], Expr],
) -> Value:
    """Returns `x` with `reduce` applied to each row. `out` may keep the reduced axes or not."""
    kept = [axis for axis in range(x.rank) if len(out.shape) == x.rank or axis not in axes]
    order = method.order(x)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        for row in method.target.each_row(kernel, x, order, axes, x.cost + 1):
            result = reduce(kernel, row, partial(x.load, kernel))
            emit([row.index[axis] for axis in kept], result)

    result_order = [kept.index(axis) for axis in order if axis in kept]
    return method.loop_nest(out.shape, out.dtype, loop_nest, result_order)


def _reduce_with(
    method: Method, out: Result, x: Value, axes: Sequence[int], combine: Combine, initial: float
) -> Value:
    x = method.cast(x, out.dtype)
    return reduce_axes(
        method, out, x, axes, lambda _, row, term: row.reduce(term, combine, out.dtype, initial)
    )


@lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum.default)
def _sum(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any, **_type: Any) -> Value:
    x, axes = method.cast(x, out.dtype), axes_of(dims, x.rank)
    return reduce_axes(method, out, x, axes, lambda _, row, term: row.sum(term, out.dtype))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any, **_type: Any) -> Value:
    x, axes = method.cast(x, compute_dtype(out.dtype)), axes_of(dims, x.rank)
    return reduce_axes(method, out, x, axes, lambda _, row, term: row.mean(term, out.dtype))


@lowers(aten.prod.default, aten.prod.dim_int)
def _prod(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any, **_type: Any) -> Value:
    return _reduce_with(method, out, x, axes_of(dims, x.rank), Expr.__mul__, 1)


@lowers(aten.amax.default, aten.max.default, prims.amax.default)
def _amax(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _reduce_with(method, out, x, axes_of(dims, x.rank), Expr.maximum, lowest(out.dtype))


@lowers(aten.amin.default, aten.min.default, prims.amin.default)
def _amin(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _reduce_with(method, out, x, axes_of(dims, x.rank), Expr.minimum, highest(out.dtype))


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def _any(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    axes = [] if dims == [] else axes_of(dims, x.rank)
    truths = Result(out.shape, torch.bool)
    return method.cast(_reduce_with(method, truths, x, axes, Expr.__or__, False), out.dtype)


def squared_deviation(term: Term, mean: Expr) -> Term:
    def square(index: Index) -> Expr:
        deviation = term(index) - mean
        return deviation * deviation

    return square


@lowers(aten.var.correction)
def _var(
    method: Method,
    out: Result,
    x: Value,
    dims: Dims = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> Value:
    def variance(kernel: Kernel, row: Row, term: Term) -> Expr:
        total = row.sum(squared_deviation(term, row.mean(term, x.dtype)), x.dtype)
        count = kernel.number(row.length, total.dtype)
        return total / (count - (1 if correction is None else correction)).maximum(0)

    return reduce_axes(method, out, method.reusable(x), axes_of(dims, x.rank), variance)


@lowers(aten.var_mean.correction)
def _var_mean(method: Method, out: Result, x: Value, dims: Dims = None, **named: Any) -> Any:
    return _var(method, out, x, dims, **named), _mean(method, out, x, dims)


def _arg_reduction(
    is_largest: bool, method: Method, out: Result, x: Value, dim: int | None = None, *_: Any
) -> Value:
    x = method.reusable(x)
    if dim is None or not x.rank:
        flat = reshape(method, x, [x.numel])
        position = _arg_reduction(is_largest, method, Result((), torch.int64), flat, 0)
        return reshape(method, method.readable(position), out.shape)
    axis = axis_of(dim, x.rank)
    combine, worst = (Expr.maximum, lowest) if is_largest else (Expr.minimum, highest)
    beyond = highest(torch.int64)

    def first_position(kernel: Kernel, row: Row, term: Term) -> Expr:
        best = row.reduce(term, combine, x.dtype, worst(x.dtype))

        def if_best(index: Index) -> Expr:
            is_best = term(index).equals(best) | term(index).isnan()
            return is_best.select(kernel.number(index[axis]), beyond)

        return row.reduce(if_best, Expr.minimum, torch.int64, beyond)

    # The input is stored, since both passes over it must see the same bits.
    x = method.materialize(x)
    return reduce_axes(method, Result(out.shape, torch.int64), x, [axis], first_position)


def _max_or_min(is_largest: bool, method: Method, out: Result, x: Value, dim: int, *_: Any) -> Any:
    values = (_amax if is_largest else _amin)(method, out, method.reusable(x), dim)
    return values, _arg_reduction(is_largest, method, out, x, dim)


lowers(aten.argmax.default)(partial(_arg_reduction, True))
lowers(aten.argmin.default)(partial(_arg_reduction, False))
lowers(aten.max.dim)(partial(_max_or_min, True))
lowers(aten.min.dim)(partial(_max_or_min, False))
