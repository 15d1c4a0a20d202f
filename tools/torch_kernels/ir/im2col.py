"""Convolution as a matmul whose rows are windows of a channels-last image (implicit im2col)."""

import dataclasses

from torch_kernels import packing
from torch_kernels.ir.kernel import Kernel
from torch_kernels.ir.method import Method
from torch_kernels.ir.sizes import Index
from torch_kernels.ir.values import Emit, LoopNest, Result, Value, channels_last
from torch_kernels.ir.window import Window


@dataclasses.dataclass(frozen=True)
class Convolution:
    out: Result
    x: Value
    filters: Value
    window: Window
    groups: int

    def filter_matrices(self, method: Method) -> Value:
        """Returns the matmul's right side: (group, taps..., input channel, output channel)."""
        if self.filters.is_weight:
            return method.precompute(packing.filter_matrices, self.filters, self.groups)
        outputs, inputs, *taps = self.filters.shape
        columns = outputs // self.groups
        shape = [self.groups, *taps, inputs, columns]
        return self.filters.view(shape, lambda at: [at[0] * columns + at[-1], at[-2], *at[1:-2]])

    def padded_image(self, method: Method) -> Value:
        """Returns the input, padded and in memory, as (batch, positions..., channel)."""
        order = channels_last(self.x.rank)
        padded = self.window.padded(method, method.cast(self.x, self.out.dtype), self.out.shape[2:])
        return method.contiguous(padded, order).permute(order)

    def windows(self, image: Value) -> Value:
        """Returns the matmul's left side: (group, batch, positions..., taps..., input channel)."""
        batch, _, *positions = self.out.shape
        axes, depth = len(positions), image.shape[-1] // self.groups

        def to_image(index: Index) -> Index:
            group, item, *rest, channel = index
            return [
                item,
                *self.window.input_index(rest[:axes], rest[axes:]),
                group * depth + channel,
            ]

        return image.view([self.groups, batch, *positions, *self.window.taps, depth], to_image)

    def result(self, method: Method, matmul: LoopNest) -> Value:
        """Returns the output, given the matmul of `windows` and `filter_matrices`."""
        out, columns = self.out, self.out.shape[1] // self.groups

        def loop_nest(kernel: Kernel, emit: Emit) -> None:
            matmul(kernel, lambda at, x: emit([at[1], at[0] * columns + at[-1], *at[2:-1]], x))

        return method.loop_nest(out.shape, out.dtype, loop_nest, channels_last(self.x.rank))
