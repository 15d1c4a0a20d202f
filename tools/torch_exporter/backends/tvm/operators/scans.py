"""Operators that walk along an axis in order: running totals, and sorting."""

from collections.abc import Callable
from typing import Any

import torch

from torch_exporter.backends.tvm.codegen import loops
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, Variable
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Size, product
from torch_exporter.backends.tvm.codegen.values import Value, Yield, replaced
from torch_exporter.backends.tvm.operators.creation import filled
from torch_exporter.backends.tvm.operators.registry import Result, aten, axis_of, lowers


def _running(combine: loops.Combine, first: int) -> Callable[..., Value]:
    def lower(method: Method, out: Result, x: Value, dim: int, **_type: Any) -> Value:
        x = method.cast(x, out.dtype)
        if not x.rank:
            return x
        axis = axis_of(dim, x.rank)
        # As in PyTorch.
        held = torch.float64 if out.dtype is torch.float32 else computed_as(out.dtype)

        def nest(kernel: Kernel, give: Yield) -> None:
            with kernel.tasks(replaced(x.shape, axis, 1), x.numel) as start:
                total = Variable(kernel, held, 1, first)
                with kernel.loop(x.shape[axis]) as position:
                    index = replaced(start, axis, position)
                    total.set(combine(total.get(), x.at(kernel, index).to(held)))
                    give(index, total.get())

        return method.nest(x.shape, out.dtype, nest)

    return lower


lowers(aten.cumsum.default)(_running(Element.__add__, 0))
lowers(aten.cumprod.default)(_running(Element.__mul__, 1))


def _merge_runs(
    kernel: Kernel,
    positions: Buffer,
    length: Size,
    number: Size,
    comes_before: Callable[[Element, Element], Element],
) -> None:
    """One pass of merge sort, from one half of `positions` to the other."""
    passes = kernel.number(number)
    run = passes.like(1) << passes
    source = kernel.position((passes & 1) * kernel.number(length))
    left, right, middle, end = (Variable(kernel, torch.int64, 1, 0) for _ in range(4))
    with kernel.loop(length) as place:
        here, count = kernel.number(place), kernel.number(length)
        with kernel.when(here.equals(end.get())):
            left.set(here)
            middle.set((here + run).minimum(count))
            right.set(middle.get())
            end.set((here + run * 2).minimum(count))
        first, second = (
            kernel.load(positions, source + kernel.position(each.get().minimum(count - 1)))
            for each in (left, right)
        )
        is_second = (left.get() >= middle.get()) | (
            (right.get() < end.get()) & comes_before(second, first)
        )
        kernel.store(positions, length - source + place, is_second.pick(second, first))
        left.set(left.get() + (~is_second).to(torch.int64))
        right.set(right.get() + is_second.to(torch.int64))


def _sorted(method: Method, x: Value, dim: int, descending: bool, count: Size = None) -> Any:
    """Stable, with NaN above every number. Only the first `count` are kept."""
    if not x.rank:
        return x, filled(method, Result((), torch.int64), 0)
    axis, x = axis_of(dim, x.rank), method.store(x)
    length = x.shape[axis]
    shape = replaced(x.shape, axis, length if count is None else count)
    passes = max(method.ranges.bound(length) - 1, 0).bit_length()
    buffers = [Buffer(dtype, product(shape)) for dtype in (x.dtype, torch.int64)]
    values, places = (Value.stored(buffer, shape) for buffer in buffers)
    kernel = method.kernel()
    with kernel.tasks(replaced(x.shape, axis, 1), x.numel * 8 * passes) as start:

        def element(position: Element) -> Element:
            return x.at(kernel, replaced(start, axis, kernel.position(position)))

        def comes_before(first: Element, second: Element) -> Element:
            low, high = map(element, (second, first) if descending else (first, second))
            if x.dtype is torch.bool:
                return ~low & high
            return (low < high) | (high.isnan() & ~low.isnan())

        positions = kernel.scratch(torch.int64, 2 * length + 1)
        with kernel.loop(length) as place:
            kernel.store(positions, place, kernel.number(place))
        with kernel.loop(passes) as number:
            _merge_runs(kernel, positions, length, number, comes_before)
        with kernel.loop(shape[axis]) as place:
            found = kernel.load(positions, passes % 2 * length + place)
            offset = values.address(replaced(start, axis, place))
            kernel.store(buffers[0], offset, element(found))
            kernel.store(buffers[1], offset, found)
    method.call(kernel, *buffers)
    return values, places


@lowers(aten.sort.default, aten.sort.stable)
def _sort(
    method: Method, out: Result, x: Value, dim: int = -1, descending: bool = False, **_: Any
) -> Any:
    return _sorted(method, x, dim, descending)


@lowers(aten.topk.default)
def _topk(
    method: Method, out: Result, x: Value, count: Size, dim: int = -1, largest: bool = True, *_: Any
) -> Any:
    return _sorted(method, x, dim, largest, count)
