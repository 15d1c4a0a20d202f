"""Operators that reduce axes to one element."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_exporter.backends.tvm.codegen import loops
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel
from torch_exporter.backends.tvm.codegen.loops import Row, Term
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Index
from torch_exporter.backends.tvm.codegen.values import Value, Yield
from torch_exporter.backends.tvm.operators.registry import Result, aten, axis_of, lowers, prims
from torch_exporter.backends.tvm.operators.views import reshape

Dims = int | Sequence[int] | None


def axes_of(dims: Dims, rank: int) -> list[int]:
    """None, and also an empty list, stand for all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({axis_of(dim, rank) for dim in listed if rank})


def reduced(
    method: Method,
    out: Result,
    x: Value,
    axes: Sequence[int],
    reduce: Callable[[Kernel, Row, Term], Element],
) -> Value:
    """`out` may keep the reduced axes or not."""
    kept = [axis for axis in range(x.rank) if len(out.shape) == x.rank or axis not in axes]
    order = method.order(x)

    def nest(kernel: Kernel, give: Yield) -> None:
        for row in loops.each_row(kernel, x.shape, order, axes, x.cost + 1):
            result = reduce(kernel, row, functools.partial(x.at, kernel))
            give([row.index[axis] for axis in kept], result)

    return method.nest(out.shape, out.dtype, nest, [kept.index(a) for a in order if a in kept])


def _folded(
    method: Method, out: Result, x: Value, axes: Sequence[int], combine: loops.Combine, first: float
) -> Value:
    x = method.cast(x, out.dtype)
    return reduced(
        method, out, x, axes, lambda _, row, term: row.reduce(term, combine, out.dtype, first)
    )


@lowers(aten.sum.default, aten.sum.dim_IntList, prims.sum.default)
def _sum(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any, **_type: Any) -> Value:
    x, axes = method.cast(x, out.dtype), axes_of(dims, x.rank)
    return reduced(method, out, x, axes, lambda _, row, term: row.sum(term, out.dtype))


@lowers(aten.mean.default, aten.mean.dim)
def _mean(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any, **_type: Any) -> Value:
    x, axes = method.cast(x, computed_as(out.dtype)), axes_of(dims, x.rank)
    return reduced(method, out, x, axes, lambda _, row, term: row.mean(term, out.dtype))


@lowers(aten.prod.default, aten.prod.dim_int)
def _prod(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any, **_type: Any) -> Value:
    return _folded(method, out, x, axes_of(dims, x.rank), Element.__mul__, 1)


@lowers(aten.amax.default, aten.max.default, prims.amax.default)
def _amax(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _folded(method, out, x, axes_of(dims, x.rank), Element.maximum, loops.lowest(out.dtype))


@lowers(aten.amin.default, aten.min.default, prims.amin.default)
def _amin(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    return _folded(method, out, x, axes_of(dims, x.rank), Element.minimum, loops.highest(out.dtype))


@lowers(aten.any.default, aten.any.dim, aten.any.dims)
def _any(method: Method, out: Result, x: Value, dims: Dims = None, *_: Any) -> Value:
    axes = [] if dims == [] else axes_of(dims, x.rank)
    truths = Result(out.shape, torch.bool)
    return method.cast(_folded(method, truths, x, axes, Element.__or__, False), out.dtype)


def squared_deviation(term: Term, mean: Element) -> Term:
    def square(index: Index) -> Element:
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
    def variance(kernel: Kernel, row: Row, term: Term) -> Element:
        total = row.sum(squared_deviation(term, row.mean(term, x.dtype)), x.dtype)
        freedom = kernel.number(row.length, total.dtype) - (1 if correction is None else correction)
        return total / freedom.maximum(0)

    return reduced(method, out, method.cheap(x), axes_of(dims, x.rank), variance)


@lowers(aten.var_mean.correction)
def _var_mean(method: Method, out: Result, x: Value, dims: Dims = None, **named: Any) -> Any:
    return _var(method, out, x, dims, **named), _mean(method, out, x, dims)


def _position_of(is_largest: bool) -> Callable[..., Value]:
    combine = Element.maximum if is_largest else Element.minimum

    def lower(method: Method, out: Result, x: Value, dim: int | None = None, *_: Any) -> Value:
        x = method.cheap(x)
        if dim is None or not x.rank:
            flat = reshape(method, x, [x.numel])
            position = lower(method, Result((), torch.int64), flat, 0)
            return reshape(method, method.readable(position), out.shape)
        axis = axis_of(dim, x.rank)
        worst = (loops.lowest if is_largest else loops.highest)(x.dtype)
        beyond = loops.highest(torch.int64)

        def first_position(kernel: Kernel, row: Row, term: Term) -> Element:
            best = row.reduce(term, combine, x.dtype, worst)

            def if_best(index: Index) -> Element:
                is_best = term(index).equals(best) | term(index).isnan()
                return is_best.pick(kernel.number(index[axis]), beyond)

            return row.reduce(if_best, Element.minimum, torch.int64, beyond)

        # Read twice, so it must give the same bits twice.
        return reduced(
            method, Result(out.shape, torch.int64), method.store(x), [axis], first_position
        )

    return lower


_argmax = lowers(aten.argmax.default)(_position_of(is_largest=True))
_argmin = lowers(aten.argmin.default)(_position_of(is_largest=False))


@lowers(aten.max.dim)
def _max(method: Method, out: Result, x: Value, dim: int, *_: Any) -> Any:
    return _amax(method, out, method.cheap(x), dim), _argmax(method, out, x, dim)


@lowers(aten.min.dim)
def _min(method: Method, out: Result, x: Value, dim: int, *_: Any) -> Any:
    return _amin(method, out, method.cheap(x), dim), _argmin(method, out, x, dim)
