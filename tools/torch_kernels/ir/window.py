"""The sliding window of convolution and pooling, and the padding that it needs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch

from torch_kernels.ir.expr import Expr
from torch_kernels.ir.kernel import Kernel
from torch_kernels.ir.method import Method
from torch_kernels.ir.sizes import Index, Size, equal
from torch_kernels.ir.values import Result, Value


@dataclasses.dataclass(frozen=True)
class Window:
    """Each field has an entry for each spatial axis. `taps` is PyTorch's `kernel_size`."""

    taps: Sequence[Size]
    stride: Sequence[int]
    padding: Sequence[Size]
    dilation: Sequence[int]

    @classmethod
    def of(
        cls, axes: int, taps: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1
    ) -> Self:
        """Takes ATen's arguments: one entry serves all axes, and `stride` defaults to `taps`."""
        fields = [
            [x] if isinstance(x, int) else x for x in (taps, stride or taps, padding, dilation)
        ]
        return cls(*(list(each) * axes if len(each) == 1 else each for each in fields))

    def input_index(self, place: Index, tap: Index) -> list[Size]:
        """Returns where a tap of the window at an output position lies in the padded input."""
        steps = zip(place, self.stride, tap, self.dilation, strict=True)
        return [at * stride + offset * dilation for at, stride, offset, dilation in steps]

    def padded(self, method: Method, x: Value, places: Sequence[Size], fill: float = 0) -> Value:
        """Returns `x` with the padding that an output of spatial size `places` reads."""
        leading = x.rank - len(self.taps)
        last = self.input_index([each - 1 for each in places], [each - 1 for each in self.taps])
        shape = [*x.shape[:leading], *(each + 1 for each in last)]
        if not any(each != 0 for each in self.padding) and all(
            method.ranges.upper_bound(wanted - length) <= 0
            for wanted, length in zip(shape, x.shape, strict=True)
        ):
            return x
        return pad(method, x, shape, [*[0] * leading, *self.padding], fill)

    def stored_with_padding(self, method: Method, x: Value, order: Sequence[int]) -> Value:
        """Has the loop nest that makes the images `x` write them between borders of zeros."""
        assert x.producer
        sides = [n + 2 * margin for n, margin in zip(x.shape[2:], self.padding, strict=True)]
        padded, kernel = Value.allocate(x.dtype, [*x.shape[:2], *sides], order), method.kernel()
        inside, name = padded, x.producer.name
        for axis, margin in enumerate(self.padding, 2):
            for start in (0, margin + x.shape[axis]) if margin else ():
                border = inside.slice(axis, start, margin)
                zeros = method.compute(border.shape, x.dtype, lambda k, _: k.number(0, x.dtype))
                method.write(kernel, zeros, border)
            inside = inside.slice(axis, margin, x.shape[axis])
        method.write(kernel, x, inside)
        method.call(kernel, padded, name=name)
        return padded


# Takes the total so far, an element, the result's index and the tap's.
Fold = Callable[[Kernel, Expr, Expr, Index, Index], Expr]


@dataclasses.dataclass(frozen=True)
class WindowReduction:
    """Pooling, or a depthwise convolution. Each total starts from `initial`, which also pads."""

    out: Result
    x: Value
    window: Window
    fold: Fold
    initial: float


def pad(
    method: Method, x: Value, shape: Sequence[Size], before: Sequence[Size], fill: float = 0
) -> Value:
    """Returns `x` padded to `shape`. Where `before` is negative, its start is cropped."""
    axes = [a for a in range(x.rank) if before[a] != 0 or not equal(shape[a], x.shape[a])]
    if not axes:
        return x
    x = method.padded_if_empty(x)

    def compute(kernel: Kernel, index: Index) -> Expr:
        index, inside = list(index), kernel.number(True, torch.bool)
        for axis in axes:
            wanted = index[axis] - before[axis]
            nearest = kernel.number(wanted).minimum(kernel.number(x.shape[axis] - 1)).maximum(0)
            index[axis] = kernel.as_index(nearest)
            place = kernel.number(wanted)
            inside &= (place >= 0) & (place < kernel.number(x.shape[axis]))
        return inside.select(x.load(kernel, index), kernel.number(fill, x.dtype))

    return method.compute(shape, x.dtype, compute, x.cost + 2, method.order(x))
