"""Pooling to a given size, whose windows differ in length."""

from collections.abc import Callable
from typing import Any

import torch

from torch_exporter.backends.tvm.codegen import loops
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel, Variable, offset_in
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, chunks, product, quotient
from torch_exporter.backends.tvm.codegen.values import Value, Yield
from torch_exporter.backends.tvm.operators.registry import Result, aten, lowers

# Takes a window's first index, its lengths, and the number of lanes.
_Pool = Callable[[Kernel, Index, list[Size], int], Element]


def _pooled(method: Method, out: Result, x: Value, axes: int, pool: _Pool) -> Value:
    order = method.order(x)

    def nest(kernel: Kernel, give: Yield) -> None:
        innermost = [axis for axis in order if out.shape[axis] != 1][-1:]
        # Each lane would need loops of its own length.
        lanes = 1 if innermost and innermost[0] >= x.rank - axes else kernel.lanes
        cost = chunks(x.numel, max(method.ranges.typical(product(out.shape)), 1))
        for index, width in loops.each_vector(kernel, out.shape, order, cost, lanes):
            sides = list(zip(index, x.shape, out.shape, strict=True))[-axes:]
            starts = [quotient(at * old, new) for at, old, new in sides]
            ends = [chunks((at + 1) * old, new) for at, old, new in sides]
            lengths = [end - start for start, end in zip(starts, ends, strict=True)]
            give(index, pool(kernel, [*index[:-axes], *starts], lengths, width))

    return method.nest(out.shape, out.dtype, nest, order)


def _moved(start: Index, steps: Index) -> Index:
    leading = len(start) - len(steps)
    return [*start[:leading], *(a + b for a, b in zip(start[leading:], steps, strict=True))]


@lowers(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def _average(method: Method, out: Result, x: Value, size: list[Size]) -> Value:
    def average(kernel: Kernel, start: Index, lengths: list[Size], lanes: int) -> Element:
        total = Variable(kernel, torch.float64, lanes, 0)
        with kernel.loops(lengths) as steps:
            total.set(total.get() + x.at(kernel, _moved(start, steps)).to(torch.float64))
        return total.get() / kernel.number(product(lengths), torch.float64)

    return _pooled(method, out, x, len(size), average)


@lowers(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)
def _maximum(method: Method, out: Result, x: Value, size: list[Size]) -> Any:
    axes = len(size)

    def search(kernel: Kernel, start: Index, lengths: list[Size], lanes: int) -> list[Element]:
        best = Variable(kernel, computed_as(x.dtype), lanes, loops.lowest(x.dtype))
        place = Variable(kernel, torch.int64, lanes, 0)
        place.set(kernel.number(offset_in(x.shape[-axes:], start[-axes:])))
        with kernel.loops(lengths) as steps:
            index = _moved(start, steps)
            element, here = x.at(kernel, index), offset_in(x.shape[-axes:], index[-axes:])
            is_better = (element > best.get()) | element.isnan()
            best.set(is_better.pick(element, best.get()))
            place.set(is_better.pick(kernel.number(here), place.get()))
        return [best.get(), place.get()]

    return (
        _pooled(method, out, x, axes, lambda *window: search(*window)[0]),
        _pooled(
            method, Result(out.shape, torch.int64), x, axes, lambda *window: search(*window)[1]
        ),
    )
