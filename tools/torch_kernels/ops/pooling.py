"""Max and average pooling. Depthwise convolution shares their loops."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_kernels.dtypes import compute_dtype, lowest
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Value, Variable
from torch_kernels.ir.sizes import prod
from torch_kernels.ir.values import Result
from torch_kernels.ir.window import Window
from torch_kernels.ops.registry import aten, lowers

# Takes the total so far, an element, the result's index and the tap's.
Fold = Callable[[Kernel, Expr, Expr, Index, Index], Expr]


def reduce_windows(
    method: Method, out: Result, x: Value, window: Window, fold: Fold, first: float
) -> Value:
    """Reduces each window from `first`, which also pads. It does not yet round to a half type."""
    leading, dtype = x.rank - len(window.taps), compute_dtype(out.dtype)
    order = method.order(method.reusable(x))
    x = window.padded(method, x, out.shape[leading:], first)
    if order[-1] >= leading:
        # Vectors run along the window, and so could not test for padding once for all lanes.
        x = method.materialize(x)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        # Vectors are wide, so that several registers share each test for padding.
        lanes = kernel.lanes * (4 if order[-1] < leading else 1)
        for index, width in kernel.each_vector(out.shape, order, prod(window.taps), lanes):
            total = Variable(kernel, dtype, width, first)
            with kernel.loops(window.taps) as tap:
                element = x.load(
                    kernel, [*index[:leading], *window.input_index(index[leading:], tap)]
                )
                total.set(fold(kernel, total.get(), element, index, tap))
            emit(index, total.get())

    return method.loop_nest(out.shape, dtype, loop_nest, order)


def _max_pool(axes: int) -> Callable[..., Value]:
    def lower(method: Method, out: Result, x: Value, *arguments: Any) -> Value:
        window = Window.of(axes, *arguments[:4])
        maximum = reduce_windows(
            method, out, x, window, lambda _, best, each, *at: best.maximum(each), lowest(out.dtype)
        )
        return method.cast(maximum, out.dtype)

    return lower


def _average_pool(axes: int) -> Callable[..., Value]:
    def lower(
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
            sides = zip(
                place, x.shape[-axes:], window.taps, window.stride, window.padding, strict=True
            )
            for at, length, size, step, margin in sides:
                start, extra = kernel.number(at * step - margin), margin if counts_padding else 0
                end = (start + kernel.number(size)).minimum(kernel.number(length + extra))
                counts.append(end - start.maximum(-extra))
            return math.prod(counts[1:], start=counts[0])

        counts = divisor or method.compute(out.shape[-axes:], torch.int64, count)
        total = reduce_windows(method, out, x, window, lambda _, total, each, *at: total + each, 0)
        return method.map(Expr.__truediv__, [total, counts], out.dtype)

    return lower


for _axes in (1, 2, 3):
    lowers(getattr(aten, f"max_pool{_axes}d").default)(_max_pool(_axes))
    lowers(getattr(aten, f"avg_pool{_axes}d").default)(_average_pool(_axes))
