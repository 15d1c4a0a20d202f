"""Operators that walk along an axis in order: cumulative sums and products, sorting, nonzero."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Buffer, Emit, Expr, Kernel, Method, Result, Size, Value, Variable
from torch_kernels.ir.rows import Combine
from torch_kernels.ir.sizes import replaced
from torch_kernels.ir.window import pad
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, axis_of, lowers
from torch_kernels.ops.views import reshape


def _scan(
    combine: Combine, initial: int, method: Method, out: Result, x: Value, dim: int, **_type: Any
) -> Value:
    x = method.cast(x, out.dtype)
    if not x.rank:
        return x
    axis = axis_of(dim, x.rank)
    # PyTorch also accumulates float32 in float64.
    held = torch.float64 if out.dtype is torch.float32 else compute_dtype(out.dtype)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        with kernel.parallel_loops(replaced(x.shape, axis, 1), x.numel) as start:
            total = Variable(kernel, held, 1, initial)
            with kernel.loop(x.shape[axis]) as position:
                index = replaced(start, axis, position)
                total.set(combine(total.get(), x.load(kernel, index).to(held)))
                emit(index, total.get())

    return method.loop_nest(x.shape, out.dtype, loop_nest)


lowers(aten.cumsum.default)(partial(_scan, Expr.__add__, 0))
lowers(aten.cumprod.default)(partial(_scan, Expr.__mul__, 1))


def nonzero(method: Method, x: Value, as_size: Callable[[Value], Size]) -> Value:
    """Returns the index of each element that is not zero. `as_size` gives their count a symbol."""
    method.operator = "nonzero"
    flags = reshape(method, method.materialize(method.cast(x, torch.bool)), [x.numel])
    padded = pad(method, flags, [x.numel + 1], [1], False)
    rows = method.materialize(
        _scan(Expr.__add__, 0, method, Result(padded.shape, torch.int64), padded, 0)
    )
    result = Value.allocate(torch.int64, [as_size(rows.select(0, x.numel)), x.rank])
    kernel = method.kernel()
    with (
        kernel.parallel_loops([x.numel], x.numel) as (flat,),
        kernel.when(flags.load(kernel, [flat])),
    ):
        row = kernel.as_index(rows.load(kernel, [flat]))
        for axis, position in enumerate(kernel.unravel(flat, x.shape) if x.numel != 0 else ()):
            result.store(kernel, [row, axis], kernel.number(position))
    method.call(kernel, result)
    return result


def _merge_runs(
    kernel: Kernel,
    positions: Buffer,
    length: Size,
    number: Size,
    comes_before: Callable[[Expr, Expr], Expr],
) -> None:
    """Writes one pass of merge sort, from one half of `positions` to the other."""
    passes = kernel.number(number)
    run = passes.coerce(1) << passes
    source = kernel.as_index((passes & 1) * kernel.number(length))
    left, right, middle, end = (Variable(kernel, torch.int64, 1, 0) for _ in range(4))
    with kernel.loop(length) as place:
        here, count = kernel.number(place), kernel.number(length)
        with kernel.when(here.equals(end.get())):
            left.set(here)
            middle.set((here + run).minimum(count))
            right.set(middle.get())
            end.set((here + run * 2).minimum(count))
        first, second = (
            kernel.load(positions, source + kernel.as_index(each.get().minimum(count - 1)))
            for each in (left, right)
        )
        is_second = (left.get() >= middle.get()) | (
            (right.get() < end.get()) & comes_before(second, first)
        )
        kernel.store(positions, length - source + place, is_second.select(second, first))
        left.set(left.get() + (~is_second).to(torch.int64))
        right.set(right.get() + is_second.to(torch.int64))


@lowers(aten.sort.default, aten.sort.stable)
def _sort(
    method: Method, out: Result, x: Value, dim: int = -1, descending: bool = False, **_: Any
) -> Any:
    """Returns as many values and indices of a stable sort as `out` holds. NaN is the largest."""
    if not x.rank:
        return x, full(method, Result((), torch.int64), 0)
    axis, x = axis_of(dim, x.rank), method.materialize(x)
    length = x.shape[axis]
    passes = max(method.ranges.upper_bound(length) - 1, 0).bit_length()
    values, indices = (Value.allocate(dtype, out.shape) for dtype in (x.dtype, torch.int64))
    kernel = method.kernel()
    with kernel.parallel_loops(replaced(x.shape, axis, 1), x.numel * 8 * passes) as start:

        def element(position: Expr) -> Expr:
            return x.load(kernel, replaced(start, axis, kernel.as_index(position)))

        def comes_before(first: Expr, second: Expr) -> Expr:
            low, high = map(element, (second, first) if descending else (first, second))
            if x.dtype is torch.bool:
                return ~low & high
            return (low < high) | (high.isnan() & ~low.isnan())

        positions = kernel.scratch(torch.int64, 2 * length + 1)
        with kernel.loop(length) as place:
            kernel.store(positions, place, kernel.number(place))
        with kernel.loop(passes) as number:
            _merge_runs(kernel, positions, length, number, comes_before)
        with kernel.loop(out.shape[axis]) as place:
            found = kernel.load(positions, passes % 2 * length + place)
            values.store(kernel, replaced(start, axis, place), element(found))
            indices.store(kernel, replaced(start, axis, place), found)
    method.call(kernel, values, indices)
    return values, indices


@lowers(aten.topk.default)
def _topk(
    method: Method, out: Result, x: Value, _k: Size, dim: int = -1, largest: bool = True, *_: Any
) -> Any:
    return _sort(method, out, x, dim, largest)
