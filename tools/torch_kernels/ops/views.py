"""Operators that only rearrange elements. Most become index arithmetic, and copy nothing."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from torch_kernels.ir import Index, Method, Result, Size, Value
from torch_kernels.ir.sizes import ceil_div, equal, is_static, offset_in, prod, replaced, try_int
from torch_kernels.ir.window import pad
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, axis_of, lowers, prims


def reshape(method: Method, x: Value, shape: Sequence[Size]) -> Value:
    """Returns `x` in another shape. It copies only to merge axes that are apart in memory."""
    if x.numel == 0:
        return full(method, Result(tuple(shape), x.dtype), 0)
    groups = _matching_axes(x.shape, shape)
    if any(len(old) > 1 for old, _ in groups):
        strides = x.strides()
        pairs = [pair for old, _ in groups for pair in itertools.pairwise(old)]
        if not x.buffer or not all(equal(strides[a], strides[b] * x.shape[b]) for a, b in pairs):
            x = method.copy(x, range(x.rank))

    def to_old(index: Index) -> Index:
        # The innermost of joined axes runs on past its end, into the others.
        flat = {
            old[-1]: offset_in([shape[axis] for axis in new], [index[axis] for axis in new])
            for old, new in groups
            if old
        }
        return [flat.get(axis, 0) for axis in range(x.rank)]

    return x.view(shape, to_old)


def _matching_axes(old: Sequence[Size], new: Sequence[Size]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of old and of new axes that hold the same elements."""
    first, second = ([axis for axis, n in enumerate(shape) if n != 1] for shape in (old, new))
    groups = []
    while first or second:
        counts = itertools.product(range(1, len(first)), range(1, len(second)))
        a, b = next(
            (
                (a, b)
                for a, b in counts
                if equal(prod(old[i] for i in first[:a]), prod(new[i] for i in second[:b]))
            ),
            (len(first), len(second)),
        )
        groups.append((first[:a], second[:b]))
        first, second = first[a:], second[b:]
    return groups


@lowers(aten.view.default, aten._unsafe_view.default, aten.squeeze, aten.unsqueeze.default)
def _view(method: Method, out: Result, x: Value, *_shape: Any) -> Value:
    return reshape(method, x, out.shape)


@lowers(aten.permute.default)
def _permute(method: Method, out: Result, x: Value, dims: Sequence[int]) -> Value:
    return x.permute([axis_of(dim, x.rank) for dim in dims])


@lowers(aten.expand.default)
def _expand(method: Method, out: Result, x: Value, _shape: Any, implicit: bool = False) -> Value:
    return method.reusable(x).expand(out.shape)


@lowers(prims.broadcast_in_dim.default)
def _broadcast(method: Method, out: Result, x: Value, _shape: Any, dims: Sequence[int]) -> Value:
    lengths = dict(zip(dims, x.shape, strict=True))
    shape = [lengths.get(axis, 1) for axis in range(len(out.shape))]
    return reshape(method, method.reusable(x), shape).expand(out.shape)


def _from_start(position: Size, length: Size) -> Size:
    """Returns a position of either sign as one that counts from the start."""
    return try_int(position + length * Min(Max(-position, 0), 1))


def _clamped(position: Size, length: Size) -> Size:
    return try_int(Min(Max(_from_start(position, length), 0), length))


def slice_length(
    method: Method, x: Value, dim: int = 0, start: Size = None, end: Size = None, step: Size = 1
) -> Size:
    length = x.shape[axis_of(dim, x.rank)]
    end = length if end is None else _clamped(end, length)
    return ceil_div(Max(end - _clamped(start or 0, length), 0), step)


@lowers(aten.slice.Tensor)
def _slice(
    method: Method,
    out: Result,
    x: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    axis, start = axis_of(dim, x.rank), start or 0
    if method.ranges.depends_on_data(start, x.shape[axis]):
        start = _clamped(start, x.shape[axis])
    elif method.ranges.largest(start) < 0:
        start = try_int(sympy.Max(start + x.shape[axis], 0))
    return x.slice(axis, start, out.shape[axis], step)


@lowers(aten.select.int)
def _select(method: Method, out: Result, x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(dim, x.rank)
    if method.ranges.depends_on_data(index, x.shape[axis]):
        index = _from_start(index, x.shape[axis])
        is_inside = sympy.And(sympy.Ge(index, 0), sympy.Lt(index, x.shape[axis]))
        method.require(full(method, Result((), torch.bool), is_inside), "an index is out of range")
        return x.select(axis, index)
    # The exporter has checked that the index has one sign at all sizes.
    return x.select(axis, index + x.shape[axis] if method.ranges.largest(index) < 0 else index)


@lowers(aten.split_with_sizes.default)
def _split(method: Method, out: Result, x: Value, sizes: Sequence[Size], dim: int = 0) -> Any:
    starts = itertools.accumulate(sizes, initial=0)
    return [x.slice(axis_of(dim, x.rank), *run) for run in zip(starts, sizes, strict=False)]


@lowers(aten.flip.default, prims.rev.default)
def flip(method: Method, out: Result | None, x: Value, dims: Sequence[int]) -> Value:
    for axis in (axis_of(dim, x.rank) for dim in dims if x.rank):
        x = x.slice(axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@lowers(aten.unfold.default)
def _unfold(method: Method, out: Result, x: Value, dim: int, _size: Size, step: Size) -> Value:
    if not x.rank:
        return x.expand(out.shape)
    axis = axis_of(dim, x.rank)
    return x.view(out.shape, lambda at: replaced(at[:-1], axis, at[axis] * step + at[-1]))


@lowers(aten.diagonal.default)
def _diagonal(
    method: Method, out: Result, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    starts = {axis_of(dim1, x.rank): max(-offset, 0), axis_of(dim2, x.rank): max(offset, 0)}

    def to_old(index: Index) -> Index:
        others = iter(index)
        return [index[-1] + starts[a] if a in starts else next(others) for a in range(x.rank)]

    return x.view(out.shape, to_old)


@lowers(aten.as_strided.default)
def _as_strided(
    method: Method,
    out: Result,
    x: Value,
    _shape: Any,
    strides: Sequence[Size],
    offset: Size | None = None,
) -> Value:
    """Lowers as_strided. The exporter has checked that `x` is whole and contiguous."""
    flat = reshape(method, method.contiguous(x), [x.numel])

    def to_flat(index: Index) -> Index:
        return [(offset or 0) + sum(at * step for at, step in zip(index, strides, strict=True))]

    return flat.view(out.shape, to_flat)


@lowers(aten.constant_pad_nd.default)
def _pad(method: Method, out: Result, x: Value, sides: Sequence[Size], value: float = 0) -> Value:
    before = [*[0] * (x.rank - len(sides) // 2), *reversed(sides[::2])]
    return pad(method, x, out.shape, before, value)


@lowers(aten.cat.default)
def _cat(method: Method, out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = axis_of(dim, len(out.shape))
    parts = [each for each in parts if each.numel != 0]
    is_image = len(out.shape) > 3 and parts and is_static(parts[0].shape[1])
    result = Value.allocate(out.dtype, out.shape, method.order(parts[0]) if is_image else ())
    kernel, start = method.kernel(), 0
    for part in parts:
        length = part.shape[axis]
        method.write(kernel, method.cast(part, out.dtype), result.slice(axis, start, length))
        start += length
    method.call(kernel, result)
    return result


def _view_scatter(
    view: Callable[..., Value], method: Method, out: Result, x: Value, part: Value, *arguments: Any
) -> Value:
    """Returns a copy of `x`, with `part` written to the elements that a view's lowering selects."""
    result, kernel = method.copy_to_update(method.cast(x, out.dtype)), method.kernel()
    region = view(method, Result(part.shape, out.dtype), result, *arguments)
    method.write(kernel, method.cast(part, out.dtype), region)
    method.call(kernel, result)
    return result


lowers(aten.slice_scatter.default)(partial(_view_scatter, _slice))
lowers(aten.select_scatter.default)(partial(_view_scatter, _select))
lowers(aten.diagonal_scatter.default)(partial(_view_scatter, _diagonal))
