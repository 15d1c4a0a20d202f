"""Operators that fold a small window of each channel: pooling, and depthwise convolution."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from torch_exporter.backends.tvm.codegen import loops
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel, Variable
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, product
from torch_exporter.backends.tvm.codegen.values import Value, Yield
from torch_exporter.backends.tvm.operators.registry import Result, aten, lowers
from torch_exporter.backends.tvm.operators.views import pad

# Takes the total so far, an element, the result's index and the tap's.
Fold = Callable[[Kernel, Element, Element, Index, Index], Element]


@dataclasses.dataclass(frozen=True)
class Window:
    """Each field has an entry for each of the last axes."""

    taps: Sequence[Size]
    stride: Sequence[int]
    padding: Sequence[Size]
    dilation: Sequence[int]

    @classmethod
    def of(
        cls, axes: int, taps: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1
    ) -> Self:
        """As ATen takes them: one entry serves all axes, and the stride defaults to the taps."""
        fields = [
            [x] if isinstance(x, int) else x for x in (taps, stride or taps, padding, dilation)
        ]
        return cls(*(list(each) * axes if len(each) == 1 else each for each in fields))

    def reach(self, place: Index, tap: Index) -> list[Size]:
        """Into the padded input."""
        steps = zip(place, self.stride, tap, self.dilation, strict=True)
        return [at * stride + offset * dilation for at, stride, offset, dilation in steps]

    def padded(self, method: Method, x: Value, places: Sequence[Size], fill: float = 0) -> Value:
        """With all that the windows at so many places reach."""
        leading = x.rank - len(self.taps)
        last = self.reach([each - 1 for each in places], [each - 1 for each in self.taps])
        shape = [*x.shape[:leading], *(each + 1 for each in last)]
        if not any(each != 0 for each in self.padding) and all(
            method.ranges.bound(wanted - length) <= 0
            for wanted, length in zip(shape, x.shape, strict=True)
        ):
            return x
        return pad(method, x, shape, [*[0] * leading, *self.padding], fill)


def folded(
    method: Method, out: Result, x: Value, window: Window, fold: Fold, first: float
) -> Value:
    """Padding holds `first`. The result is not yet rounded to a half type."""
    leading, dtype = x.rank - len(window.taps), computed_as(out.dtype)
    order = method.order(method.cheap(x))
    x = window.padded(method, x, out.shape[leading:], first)
    if order[-1] >= leading:
        # Vectors run along the window, and so could not test for padding once for all lanes.
        x = method.store(x)

    def nest(kernel: Kernel, give: Yield) -> None:
        # Wide, so that several registers share each test for padding.
        lanes = kernel.lanes * (4 if order[-1] < leading else 1)
        for index, width in loops.each_vector(
            kernel, out.shape, order, product(window.taps), lanes
        ):
            total = Variable(kernel, dtype, width, first)
            with kernel.loops(window.taps) as tap:
                element = x.at(kernel, [*index[:leading], *window.reach(index[leading:], tap)])
                total.set(fold(kernel, total.get(), element, index, tap))
            give(index, total.get())

    return method.nest(out.shape, dtype, nest, order)


def _max_pool(axes: int) -> Callable[..., Value]:
    def lower(method: Method, out: Result, x: Value, *arguments: Any) -> Value:
        window = Window.of(axes, *arguments[:4])
        lowest = loops.lowest(out.dtype)
        peak = folded(method, out, x, window, lambda _, best, each, *at: best.maximum(each), lowest)
        return method.cast(peak, out.dtype)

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

        def count(kernel: Kernel, place: Index) -> Element:
            counts = []
            sides = zip(
                place, x.shape[-axes:], window.taps, window.stride, window.padding, strict=True
            )
            for at, length, size, step, margin in sides:
                start, extra = kernel.number(at * step - margin), margin if counts_padding else 0
                end = (start + kernel.number(size)).minimum(kernel.number(length + extra))
                counts.append(end - start.maximum(-extra))
            return math.prod(counts[1:], start=counts[0])

        counts = divisor or method.formula(out.shape[-axes:], torch.int64, count)
        total = folded(method, out, x, window, lambda _, total, each, *at: total + each, 0)
        return method.map(Element.__truediv__, [total, counts], out.dtype)

    return lower


for _axes in (1, 2, 3):
    lowers(getattr(aten, f"max_pool{_axes}d").default)(_max_pool(_axes))
    lowers(getattr(aten, f"avg_pool{_axes}d").default)(_average_pool(_axes))
