"""Gathers and scatters, which take their indices from a tensor. Each index is bounds-checked."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_kernels.dtypes import highest, lowest
from torch_kernels.errors import Unsupported
from torch_kernels.ir import Expr, Index, Kernel, Method, Result, Size, Value
from torch_kernels.ir.rows import Combine
from torch_kernels.ir.sizes import broadcast_shape, replaced
from torch_kernels.ir.values import Origin, broadcast_index
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, axis_of, lowers
from torch_kernels.ops.views import reshape
from torch_kernels.quant.policy import can_quantize_table
from torch_kernels.quant.tables import quantized_table
from torch_kernels.tied_weights import Panels

_Locate = Callable[[Kernel, Index], Index]  # Returns the index that is gathered or scattered to.
_REDUCTIONS: dict[str, Combine] = {
    "add": Expr.__add__,
    "sum": Expr.__add__,
    "multiply": Expr.__mul__,
    "prod": Expr.__mul__,
    "amax": Expr.maximum,
    "amin": Expr.minimum,
}


def _checked(method: Method, positions: Value, length: Size, *, from_end: bool = False) -> Value:
    """Checks the indices, and returns them clamped, since a GPU goes on after a failed check."""
    if positions.dtype in (torch.bool, torch.uint8):
        raise Unsupported("with a mask for an index")
    positions = method.reusable(positions)
    if from_end:
        positions = method.map(
            lambda at, n: (at < 0).select(at + n, at), [positions, length], torch.int64
        )
    operands, types = [positions, length], [torch.int64] * 2
    fits = method.map(lambda at, n: (at >= 0) & (at < n), operands, torch.bool, inputs_as=types)
    method.require(fits, "an index is out of range")
    return method.map(lambda at, n: at.minimum(n - 1).maximum(0), operands, torch.int64)


def _advanced_index(
    method: Method, x: Value, indices: Sequence[Value | None], *, from_end: bool = True
) -> tuple[list[Size], _Locate, list[int]]:
    """Returns the shape of `x[indices]`, a map from its indices to `x`'s, and its sliced axes."""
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
    sliced_axes = [*range(first), *range(first + len(common), len(shape))]

    def locate(kernel: Kernel, index: Index) -> Index:
        shared = index[first : first + len(common)]
        found = {axis: index[place] for axis, place in zip(others, sliced_axes, strict=True)}
        for axis, each in given.items():
            found[axis] = kernel.as_index(each.load(kernel, broadcast_index(each.shape, shared)))
        return [found[axis] for axis in range(x.rank)]

    return shape, locate, sliced_axes


def _read_from_panels(method: Method, table: Value, panels: Panels) -> Value:
    packed = method.weight(panels.step)
    width = packed.shape[-1]

    def element(kernel: Kernel, index: Index) -> Expr:
        row, column = reversed(index) if panels.is_transposed else index
        panel = kernel.as_index(kernel.number(column) / kernel.number(width))
        return packed.load(kernel, [panel, row, column - panel * width])

    return method.compute(table.shape, table.dtype, element)


def _gathered(method: Method, x: Value, shape: Sequence[Size], locate: _Locate) -> Value:
    if x.step is not None and x.step in method.tied:
        x = _read_from_panels(method, x, method.tied[x.step])
    x = method.padded_if_empty(method.reusable(x))
    return method.compute(shape, x.dtype, lambda kernel, at: x.load(kernel, locate(kernel, at)), 5)


def _indexed(method: Method, x: Value, indices: Sequence[Value | None], from_end: bool) -> Value:
    shape, locate, _ = _advanced_index(method, x, indices, from_end=from_end)
    result = _gathered(method, x, shape, locate)
    if indices[0] and indices[0].rank == 1 and not any(indices[1:]) and not x.origin.items:

        def item(kernel: Kernel, index: Index) -> Expr:
            return kernel.number(locate(kernel, [*index, *[0] * (x.rank - 1)])[0])

        result.copied_from = Origin(x.origin.stored, method.compute(shape[:1], torch.int64, item))
    return result


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(method: Method, out: Result, x: Value, indices: Sequence[Value | None]) -> Value:
    return _indexed(method, x, indices, from_end=True)


@lowers(aten.embedding.default)
def _embedding(method: Method, out: Result, table: Value, rows: Value, *_training: Any) -> Value:
    shape, locate, _ = _advanced_index(method, table, [rows], from_end=False)
    if not can_quantize_table(method, table):
        return _gathered(method, table, shape, locate)
    stored = quantized_table(method, table)
    return method.compute(
        shape, table.dtype, lambda kernel, at: stored.load(kernel, locate(kernel, at)), stored.cost
    )


@lowers(aten.index_select.default)
def _index_select(method: Method, out: Result, x: Value, dim: int, positions: Value) -> Value:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    indices = [*[None] * axis_of(dim, x.rank), positions]
    chosen = _indexed(method, x, indices, from_end=False)
    return chosen if out.shape else reshape(method, chosen, out.shape)


def _at_least_1d(x: Value) -> Value:
    return x if x.rank else x.unsqueeze(0)


def _along(method: Method, x: Value, dim: int, positions: Value) -> _Locate:
    axis = axis_of(dim, x.rank)
    positions = _checked(method, positions, x.shape[axis])
    return lambda kernel, at: replaced(at, axis, kernel.as_index(positions.load(kernel, at)))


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
    combine: Combine | None,
    independent: Sequence[int],
    vectorize: bool = False,
) -> Value:
    """Returns a copy of `x` with the updates applied. See `Kernel.each_update` for their order."""
    result, kernel = method.copy_to_update(x), method.kernel()
    for index in kernel.each_update(updates.shape, independent, vectorize, x.numel):
        target = locate(kernel, index)
        update = updates.load(kernel, index).to(x.dtype)
        new = combine(result.load(kernel, target), update) if combine else update
        result.store(kernel, target, new)
    method.call(kernel, result)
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
    shape, locate, sliced_axes = _advanced_index(method, x, indices)
    while updates.rank > len(shape):
        updates = updates.select(0, 0)
    combine = Expr.__add__ if accumulate else None
    vectorize = len(shape) - 1 in sliced_axes
    return _scattered(method, x, updates.expand(shape), locate, combine, sliced_axes, vectorize)


@lowers(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def _scatter(
    method: Method, out: Result, x: Value, dim: int, positions: Value, new: Any, reduce: str = ""
) -> Value:
    x, positions = _at_least_1d(x), _at_least_1d(positions)
    if positions.numel == 0:
        return reshape(method, x, out.shape)
    if not isinstance(new, Value):
        new = full(method, Result(positions.shape, x.dtype), new)
    updates = _at_least_1d(new).view(positions.shape, lambda index: index)
    locate = _along(method, x, dim, positions)
    others = [axis for axis in range(x.rank) if axis != axis_of(dim, x.rank)]
    result = _scattered(method, x, updates, locate, _REDUCTIONS[reduce] if reduce else None, others)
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
    if not include_self:
        neutral = {"amax": lowest(x.dtype), "amin": highest(x.dtype), "prod": 1}
        x = _scatter(method, out, x, dim, positions, neutral.get(reduce, 0))
    return _scatter(method, out, x, dim, positions, new, reduce)
