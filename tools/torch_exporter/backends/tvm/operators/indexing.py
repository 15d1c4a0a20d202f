"""Operators that read or write at positions which a tensor gives. Each position is checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_exporter.backends.tvm.codegen import loops
from torch_exporter.backends.tvm.codegen.elements import Element
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel
from torch_exporter.backends.tvm.codegen.method import Method, broadcast_shape
from torch_exporter.backends.tvm.codegen.sizes import Index, Size
from torch_exporter.backends.tvm.codegen.values import Value, broadcast_index, replaced
from torch_exporter.backends.tvm.operators.creation import filled
from torch_exporter.backends.tvm.operators.registry import (
    Result,
    Unsupported,
    aten,
    axis_of,
    lowers,
)
from torch_exporter.backends.tvm.operators.views import reshape

_Locate = Callable[[Kernel, Index], Index]
_Combine = Callable[[Element, Element], Element]
_REDUCTIONS: dict[str, _Combine] = {
    "add": Element.__add__,
    "sum": Element.__add__,
    "multiply": Element.__mul__,
    "prod": Element.__mul__,
    "amax": Element.maximum,
    "amin": Element.minimum,
}


def _checked(method: Method, positions: Value, length: Size, *, from_end: bool = False) -> Value:
    """Also clamped, since the branch of a torch.cond that is not taken runs unchecked."""
    if positions.dtype in (torch.bool, torch.uint8):
        raise Unsupported("with a mask for an index")
    positions = method.cheap(positions)
    if from_end:
        positions = method.map(
            lambda at, n: (at < 0).pick(at + n, at), [positions, length], torch.int64
        )
    operands, types = [positions, length], [torch.int64] * 2
    fits = method.map(lambda at, n: (at >= 0) & (at < n), operands, torch.bool, inputs_as=types)
    method.require(fits, "an index is out of range")
    return method.map(lambda at, n: at.minimum(n - 1).maximum(0), operands, torch.int64)


def _advanced(
    method: Method, x: Value, indices: Sequence[Value | None], *, from_end: bool = True
) -> tuple[list[Size], _Locate, list[int]]:
    """NumPy's indexing: the result's shape, where its elements are in `x`, and its plain axes."""
    given = {
        axis: _checked(method, each, x.shape[axis], from_end=from_end)
        for axis, each in enumerate(indices)
        if each is not None
    }
    common = broadcast_shape([each.shape for each in given.values()])
    are_adjacent = max(given) - min(given) + 1 == len(given)
    first = min(given) if are_adjacent else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    lengths = [x.shape[axis] for axis in others]
    shape = [*lengths[:first], *common, *lengths[first:]]
    plain_axes = [*range(first), *range(first + len(common), len(shape))]

    def locate(kernel: Kernel, index: Index) -> Index:
        shared = index[first : first + len(common)]
        found = {axis: index[place] for axis, place in zip(others, plain_axes, strict=True)}
        for axis, each in given.items():
            found[axis] = kernel.position(each.at(kernel, broadcast_index(each.shape, shared)))
        return [found[axis] for axis in range(x.rank)]

    return shape, locate, plain_axes


def _gathered(method: Method, x: Value, shape: Sequence[Size], locate: _Locate) -> Value:
    x = method.with_room(method.cheap(x))
    return method.formula(shape, x.dtype, lambda kernel, at: x.at(kernel, locate(kernel, at)), 5)


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(method: Method, out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    return _gathered(method, x, *_advanced(method, x, indices)[:2])


@lowers(aten.embedding.default)
def _embedding(method: Method, out: Result, table: Value, rows: Value, *_training: Any) -> Value:
    return _gathered(method, table, *_advanced(method, table, [rows], from_end=False)[:2])


@lowers(aten.index_select.default)
def _index_select(method: Method, out: Result, x: Value, dim: int, positions: Value) -> Value:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    indices = [*[None] * axis_of(dim, x.rank), positions]
    chosen = _gathered(method, x, *_advanced(method, x, indices, from_end=False)[:2])
    return reshape(method, chosen, out.shape)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.unsqueeze(0)


def _along(method: Method, x: Value, dim: int, positions: Value) -> _Locate:
    axis = axis_of(dim, x.rank)
    positions = _checked(method, positions, x.shape[axis])
    return lambda kernel, at: replaced(at, axis, kernel.position(positions.at(kernel, at)))


@lowers(aten.gather.default)
def _gather(method: Method, out: Result, x: Value, dim: int, positions: Value, **_: bool) -> Value:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    chosen = _gathered(method, x, positions.shape, _along(method, x, dim, positions))
    return reshape(method, chosen, out.shape)


def _scattered(
    method: Method,
    x: Value,
    updates: Value,
    locate: _Locate,
    plain_axes: Sequence[int],
    combine: _Combine | None,
) -> Value:
    """Updates that may meet at one position are made in order, on one thread.

    Those that differ on one of `plain_axes` never meet.
    """
    buffer = Buffer(x.dtype, x.numel)
    result = Value.stored(buffer, x.shape)
    kernel = method.kernel()
    method.write(kernel, x, result)

    def update_at(index: Index) -> None:
        offset = result.address(locate(kernel, index))
        update = updates.at(kernel, index).to(x.dtype)
        new = combine(kernel.load(buffer, offset), update) if combine else update
        kernel.store(buffer, offset, new)

    if method.on_gpu:
        apart = [n if axis in plain_axes else 1 for axis, n in enumerate(updates.shape)]
        in_turn = [1 if axis in plain_axes else n for axis, n in enumerate(updates.shape)]
        with (
            kernel.tasks(apart, updates.numel) as start,
            kernel.when(kernel.number(x.numel) > 0),
            kernel.loops(in_turn) as steps,
        ):
            update_at([first + step for first, step in zip(start, steps, strict=True)])
    else:
        has_vectors = updates.rank - 1 in plain_axes
        counts = updates.shape[:-1] if has_vectors else updates.shape
        with kernel.when(kernel.number(x.numel) > 0), kernel.loops(counts) as outer:
            for last, _ in kernel.vectors(updates.shape[-1]) if has_vectors else [(None, 1)]:
                update_at([*outer, last] if has_vectors else outer)
    method.call(kernel, buffer)
    return result


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def _index_put(
    method: Method,
    out: Result,
    x: Value,
    indices: Sequence[Value | None],
    updates: Value,
    accumulate: bool = False,
) -> Value:
    *skipped, mask = indices
    if mask and mask.dtype is torch.bool and not any(skipped) and updates.numel == 1:
        rest = x.rank - len(skipped) - mask.rank
        operands = [
            reshape(method, mask, [*mask.shape, *[1] * rest]),
            reshape(method, updates, ()),
            x,
        ]

        def put(chosen: Element, new: Element, old: Element) -> Element:
            return chosen.pick(old + new if accumulate else new, old)

        return method.map(put, operands, x.dtype, inputs_as=[torch.bool, x.dtype, x.dtype])
    shape, locate, plain_axes = _advanced(method, x, indices)
    while updates.rank > len(shape):
        updates = updates.select(0, 0)
    combine = Element.__add__ if accumulate else None
    return _scattered(method, x, updates.expand(shape), locate, plain_axes, combine)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(
    method: Method, out: Result, x: Value, dim: int, positions: Value, new: Any, reduce: str = ""
) -> Value:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    if positions.numel == 0:
        return reshape(method, x, out.shape)
    if not isinstance(new, Value):
        new = filled(method, Result(positions.shape, x.dtype), new)
    updates = _at_least_1d(new).view(positions.shape, lambda index: index)
    locate = _along(method, x, dim, positions)
    # A CPU would need a vector of addresses.
    others = [axis for axis in range(x.rank) if axis != axis_of(dim, x.rank) and method.on_gpu]
    result = _scattered(method, x, updates, locate, others, _REDUCTIONS[reduce] if reduce else None)
    return reshape(method, result, out.shape)


@lowers(aten.scatter_add.default)
def _scatter_add(method: Method, out: Result, *arguments: Any) -> Value:
    x, dim, positions, new = arguments
    return _scatter(method, out, x, dim, positions, new, "add")


@lowers(aten.scatter_reduce.two)
def _scatter_reduce(
    method: Method, out: Result, *arguments: Any, include_self: bool = True
) -> Value:
    x, dim, positions, new, reduce = arguments
    if reduce not in _REDUCTIONS:
        raise Unsupported(f"with reduce='{reduce}'")
    if not include_self:
        neutral = {"amax": loops.lowest(x.dtype), "amin": loops.highest(x.dtype), "prod": 1}
        x = _scatter(method, out, x, dim, positions, neutral.get(reduce, 0))
    return _scatter(method, out, x, dim, positions, new, reduce)
