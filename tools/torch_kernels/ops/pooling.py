"""Max and average pooling, plain and adaptive."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_kernels.dtypes import compute_dtype, lowest
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Result, Size, Value, Variable
from torch_kernels.ir.sizes import ceil_div, offset_in, prod, quotient
from torch_kernels.ir.window import Window, WindowReduction
from torch_kernels.ops.registry import aten, lowers

# Takes a window's first index, its lengths, and the number of lanes.
_Pool = Callable[[Kernel, Index, list[Size], int], Expr]


def _max_pool(axes: int, method: Method, out: Result, x: Value, *arguments: Any) -> Value:
    window = Window.of(axes, *arguments[:4])
    maximum = WindowReduction(
        out, x, window, lambda _, best, each, *at: best.maximum(each), lowest(out.dtype)
    )
    return method.cast(method.target.reduce_windows(method, maximum), out.dtype)


def _average_pool(
    axes: int,
    method: Method,
    out: Result,
    x: Value,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    _ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Value:
    window = Window.of(axes, taps, stride, padding)

    def count(kernel: Kernel, place: Index) -> Expr:
        counts = []
        sides = zip(place, x.shape[-axes:], window.taps, window.stride, window.padding, strict=True)
        for at, length, size, step, margin in sides:
            start, extra = kernel.number(at * step - margin), margin if counts_padding else 0
            end = (start + kernel.number(size)).minimum(kernel.number(length + extra))
            counts.append(end - start.maximum(-extra))
        return math.prod(counts[1:], start=counts[0])

    counts = divisor or method.compute(out.shape[-axes:], torch.int64, count)
    summing = WindowReduction(out, x, window, lambda _, total, each, *at: total + each, 0)
    total = method.target.reduce_windows(method, summing)
    return method.map(Expr.__truediv__, [total, counts], out.dtype)


for _axes in (1, 2, 3):
    lowers(getattr(aten, f"max_pool{_axes}d").default)(partial(_max_pool, _axes))
    lowers(getattr(aten, f"avg_pool{_axes}d").default)(partial(_average_pool, _axes))


def _adaptive_pool(method: Method, out: Result, x: Value, axes: int, pool: _Pool) -> Value:
    """Pools the last `axes` axes to a given output size, where windows differ in length."""
    order = method.order(x)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        innermost = [axis for axis in order if out.shape[axis] != 1][-1:]
        # Along a pooled axis, each lane would need loops of its own length.
        lanes = 1 if innermost and innermost[0] >= x.rank - axes else kernel.lanes
        cost = ceil_div(x.numel, max(method.ranges.typical(prod(out.shape)), 1))
        for index, width in kernel.each_vector(out.shape, order, cost, lanes):
            sides = list(zip(index, x.shape, out.shape, strict=True))[-axes:]
            starts = [quotient(at * old, new) for at, old, new in sides]
            ends = [ceil_div((at + 1) * old, new) for at, old, new in sides]
            lengths = [end - start for start, end in zip(starts, ends, strict=True)]
            emit(index, pool(kernel, [*index[:-axes], *starts], lengths, width))

    return method.loop_nest(out.shape, out.dtype, loop_nest, order)


def _moved(start: Index, steps: Index) -> Index:
    leading = len(start) - len(steps)
    return [*start[:leading], *(a + b for a, b in zip(start[leading:], steps, strict=True))]


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _adaptive_average(method: Method, out: Result, x: Value, size: list[Size]) -> Value:
    def average(kernel: Kernel, start: Index, lengths: list[Size], lanes: int) -> Expr:
        total = Variable(kernel, torch.float64, lanes, 0)
        with kernel.loops(lengths) as steps:
            total.set(total.get() + x.load(kernel, _moved(start, steps)).to(torch.float64))
        return total.get() / kernel.number(prod(lengths), torch.float64)

    return _adaptive_pool(method, out, x, len(size), average)


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _adaptive_max(method: Method, out: Result, x: Value, size: list[Size]) -> Any:
    axes = len(size)

    def search(kernel: Kernel, start: Index, lengths: list[Size], lanes: int) -> list[Expr]:
        best = Variable(kernel, compute_dtype(x.dtype), lanes, lowest(x.dtype))
        place = Variable(kernel, torch.int64, lanes, 0)
        place.set(kernel.number(offset_in(x.shape[-axes:], start[-axes:])))
        with kernel.loops(lengths) as steps:
            index = _moved(start, steps)
            element, here = x.load(kernel, index), offset_in(x.shape[-axes:], index[-axes:])
            is_better = (element > best.get()) | element.isnan()
            best.set(is_better.select(element, best.get()))
            place.set(is_better.select(kernel.number(here), place.get()))
        return [best.get(), place.get()]

    maxima = _adaptive_pool(method, out, x, axes, lambda *window: search(*window)[0])
    indices = Result(out.shape, torch.int64)
    return maxima, _adaptive_pool(method, indices, x, axes, lambda *window: search(*window)[1])
