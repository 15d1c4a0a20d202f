"""Operators that only rearrange elements. Most become index arithmetic, and copy nothing."""

import itertools
from collections.abc import Sequence
from typing import Any

import sympy

from torch_kernels.ir import Index, Method, Size, Value
from torch_kernels.ir.sizes import equal, is_static, offset_in, prod, replaced, try_int
from torch_kernels.ir.values import Result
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


@lowers(
    aten.view.default,
    aten._unsafe_view.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.unsqueeze.default,
)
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


def _from_start(method: Method, position: Size, length: Size) -> Size:
    """Resolves a negative index. The exporter has checked that its sign never changes."""
    return position + length if method.ranges.largest(position) < 0 else position


def _slice_start(method: Method, start: Size | None, length: Size) -> Size:
    if method.ranges.largest(start or 0) >= 0:
        return start or 0
    return try_int(sympy.Max(start + length, 0))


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
    axis = axis_of(dim, x.rank)
    return x.slice(axis, _slice_start(method, start, x.shape[axis]), out.shape[axis], step)


@lowers(aten.select.int)
def _select(method: Method, out: Result, x: Value, dim: int, index: Size) -> Value:
    axis = axis_of(dim, x.rank)
    return x.select(axis, _from_start(method, index, x.shape[axis]))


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


def _write_parts(method: Method, out: Result, order: Sequence[int], parts: Any) -> Value:
    """Returns a new tensor. Each part is written in turn to the view that its function returns."""
    result, kernel = Value.allocate(out.dtype, out.shape, order), method.kernel()
    for part, view_of in parts:
        method.write(kernel, method.cast(part, out.dtype), view_of(result))
    method.call(kernel, result)
    return result


@lowers(aten.cat.default)
def _cat(method: Method, out: Result, parts: Sequence[Value], dim: int = 0) -> Value:
    axis = axis_of(dim, len(out.shape))
    parts = [each for each in parts if each.numel != 0]
    starts = itertools.accumulate((each.shape[axis] for each in parts), initial=0)
    placed = [
        (part, lambda whole, start=start, part=part: whole.slice(axis, start, part.shape[axis]))
        for part, start in zip(parts, starts, strict=False)
    ]
    is_image = len(out.shape) > 3 and parts and is_static(parts[0].shape[1])
    return _write_parts(method, out, method.order(parts[0]) if is_image else (), placed)


@lowers(aten.slice_scatter.default)
def _slice_scatter(
    method: Method,
    out: Result,
    x: Value,
    part: Value,
    dim: int = 0,
    start: Size | None = None,
    end: Size | None = None,
    step: Size = 1,
) -> Value:
    axis = axis_of(dim, x.rank)
    run = _slice_start(method, start, x.shape[axis]), part.shape[axis], step
    parts = [(x, lambda whole: whole), (part, lambda whole: whole.slice(axis, *run))]
    return _write_parts(method, out, (), parts)


@lowers(aten.select_scatter.default)
def _select_scatter(
    method: Method, out: Result, x: Value, part: Value, dim: int, index: Size
) -> Value:
    axis = axis_of(dim, x.rank)
    position = _from_start(method, index, x.shape[axis])
    parts = [(x, lambda whole: whole), (part, lambda whole: whole.select(axis, position))]
    return _write_parts(method, out, (), parts)


@lowers(aten.diagonal_scatter.default)
def _diagonal_scatter(method: Method, out: Result, x: Value, part: Value, *which: int) -> Value:
    line = Result(part.shape, out.dtype)
    parts = [(x, lambda whole: whole), (part, lambda whole: _diagonal(method, line, whole, *which))]
    return _write_parts(method, out, (), parts)
