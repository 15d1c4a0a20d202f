"""Keeps large images in int8 between a convolution and a depthwise one after it.

Memory limits such a pair, since it does little arithmetic for each byte. The first convolution
quantizes each pixel while its channels are still in the L1 cache. Every pixel has its own range, so
nothing is clipped.
"""

import functools

import torch

from torch_kernels.cpu.kernel import CpuKernel
from torch_kernels.ir import Expr, Index, Kernel, Method, Size, Value
from torch_kernels.ir.sizes import is_static, offset_in, prod, quotient
from torch_kernels.ir.values import channels_last
from torch_kernels.quant import activations
from torch_kernels.quant.policy import wants_int8

_MOST_CHANNELS = 256
_FEWEST_ELEMENTS = 2**21  # Smaller images stay in the cache, where floats are quicker.
_PIXELS_IN_FLIGHT = 8  # No register tile has more rows.


def is_worthwhile(method: Method, x: Value) -> bool:
    can_quantize = x.producer and x.producer.has_whole_pixels and x.dtype is torch.float32
    is_narrow = is_static(x.shape[1]) and x.shape[1] <= _MOST_CHANNELS
    is_large = method.ranges.typical(x.numel) >= _FEWEST_ELEMENTS
    return bool(wants_int8(method) and can_quantize and is_narrow and is_large)


def stored_in_int8(method: Method, x: Value) -> Value:
    """Runs the loop nest of `x`, and returns a lazy value that dequantizes what it has stored."""
    kernel, producer = method.kernel(), x.producer
    assert isinstance(kernel, CpuKernel) and producer
    kernel.pixel_sink = sink = _Quantizer(kernel, x)
    method.write(kernel, x, sink.in_flight)
    method.call(kernel, sink.bytes, sink.parameters, name=producer.name)
    return method.compute(x.shape, x.dtype, sink.dequantized, 2, channels_last(x.rank))


class _Quantizer:
    """A `PixelSink`. The last few pixels wait as floats in a ring buffer, `in_flight`."""

    def __init__(self, kernel: Kernel, x: Value) -> None:
        self._kernel, self._channels, self._pixels = kernel, x.shape[1], [x.shape[0], *x.shape[2:]]
        self.in_flight = Value(x.shape, x.dtype, lambda at: self._slot(self._pixel(at)) + at[1])
        self.bytes = Value.allocate(torch.uint8, [prod(self._pixels), self._channels])
        self.parameters = Value.allocate(torch.float32, [prod(self._pixels), 2])

    def begin(self) -> None:
        length = _PIXELS_IN_FLIGHT * self._channels
        self.in_flight.buffer = self._kernel.scratch(torch.float32, length)

    def finish(self, pixel: Size) -> None:
        kernel, read = self._kernel, functools.partial(self._read, pixel)
        limits = activations.range_of(kernel, read, self._channels)
        scale, zero_point = activations.scale_and_zero_point(*limits)
        for place, each in enumerate((scale, -zero_point * scale)):
            self.parameters.store(kernel, [pixel, place], each)
        for at, _ in kernel.vectors(self._channels, activations.WORD * kernel.lanes):
            self.bytes.store(kernel, [pixel, at], activations.to_bytes(read(at), scale, zero_point))

    def dequantized(self, kernel: Kernel, at: Index) -> Expr:
        scale, offset = (self.parameters.load(kernel, [self._pixel(at), n]) for n in (0, 1))
        stored = self.bytes.load(kernel, [self._pixel(at), at[1]])
        return stored.to(torch.int32).to(torch.float32).mul_add(scale, offset)

    def _pixel(self, index: Index) -> Size:
        return offset_in(self._pixels, [index[0], *index[2:]])

    def _slot(self, pixel: Size) -> Size:
        return (pixel - quotient(pixel, _PIXELS_IN_FLIGHT) * _PIXELS_IN_FLIGHT) * self._channels

    def _read(self, pixel: Size, channel: Size) -> Expr:
        assert self.in_flight.buffer
        return self._kernel.load(self.in_flight.buffer, self._slot(pixel) + channel)
