"""Dynamic asymmetric quantization of activations to uint8, packed four to an int32 (a word).

Each row or image has its own scale and zero point, so that no item of a batch affects another.
"""

import dataclasses
from collections.abc import Iterator

import torch
from tvm import tirx

from torch_kernels.ir import Expr, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.sizes import ceil_div, prod
from torch_kernels.ir.vector_math import ROUNDER

WORD = 4
_LEVELS = 254  # This is not 255, since rounding the zero point may add one.
_NARROWEST_RANGE = 1e-30


@dataclasses.dataclass(frozen=True)
class Quantized:
    """A tensor whose elements are `scale * (byte - zero_point)`."""

    words: Value
    scales: Value  # These two have the leading axes of `words`.
    zero_points: Value


def quantize(method: Method, x: Value, leading: int, padded: Value | None = None) -> Quantized:
    """Quantizes `x`, with a scale for each index of its first `leading` axes.

    If given, `padded` is `x` with zero padding. It is quantized instead, with the scales of `x`.
    """
    # The result is cached, since attention has three projections of one input.
    key = (padded or x, leading)
    if key not in method.quantized:
        scales, zero_points = _scales_and_zero_points(method, x, leading)
        method.quantized[key] = _quantize(method, padded or x, scales, zero_points)
    quantized: Quantized = method.quantized[key]
    return quantized


def _scales_and_zero_points(method: Method, x: Value, leading: int) -> tuple[Value, Value]:
    method.materialize(x)
    outer, inner = x.shape[:leading], x.shape[leading:]
    if len(inner) > 1 and x.is_dense(range(x.rank)):
        address, first = x.address, [0] * len(inner)
        inner = (prod(inner),)
        x = Value(
            (*outer, *inner), x.dtype, lambda at: address([*at[:-1], *first]) + at[-1], x.buffer
        )
    scales, zero_points = (Value.allocate(torch.float32, outer) for _ in range(2))
    kernel = method.kernel()
    lanes = 4 * kernel.lanes  # Four independent accumulators hide the latency.
    with kernel.parallel_loops(outer, x.numel * 2) as index:
        low, high, poison = (Variable(kernel, torch.float32, lanes, 0) for _ in range(3))
        with kernel.loops(inner[:-1]) as middle:
            for position, _ in kernel.vectors(inner[-1], lanes):
                each = _padded_to(x.load(kernel, [*index, *middle, position]), lanes)
                low.set((each < low.get()).select(each, low.get()))
                high.set((each > high.get()).select(each, high.get()))
                poison.set(each.mul_add(0, poison.get()))  # This is NaN unless all are finite.
        lowest = low.get().reduce_lanes(lambda a, b: (a < b).select(a, b))
        highest = high.get().reduce_lanes(lambda a, b: (a > b).select(a, b))
        scale = (highest / _LEVELS - lowest / _LEVELS).maximum(_NARROWEST_RANGE)
        scales.store(kernel, index, scale + poison.get().reduce_lanes(Expr.__add__))
        zero_points.store(kernel, index, 0.5 - lowest / scale + ROUNDER - ROUNDER)
    method.call(kernel, scales, zero_points, name="int8_ranges")
    return scales, zero_points


def _quantize(method: Method, x: Value, scales: Value, zero_points: Value) -> Quantized:
    *outer, depth = x.shape
    words, kernel = Value.allocate(torch.int32, [*outer, ceil_div(depth, WORD)]), method.kernel()
    with kernel.parallel_loops(outer, x.numel * 4) as index:
        inverse = 1 / scales.load(kernel, index[: scales.rank])
        shift = zero_points.load(kernel, index[: scales.rank]) + ROUNDER
        for start, lanes in _word_chunks(kernel, depth):
            each = x.load(kernel, [*index, start * WORD + kernel.lane(lanes)])
            count = ceil_div(lanes, WORD)
            bits = each.mul_add(inverse, shift).bitcast(torch.int32)
            # The padding does no harm, since the weights that it meets are 0.
            as_bytes = _padded_to(bits.to(torch.uint8), count * WORD).broadcast(count * WORD)
            joined = tirx.reinterpret(type_name(torch.int32, count), as_bytes)
            word = kernel.bind(joined, torch.int32, count)
            words.store(kernel, [*index, start + kernel.lane(count)], word)
    method.call(kernel, words, name="int8_input")
    return Quantized(words, scales, zero_points)


def _word_chunks(kernel: Kernel, length: int) -> Iterator[tuple[Size, int]]:
    """Loops over `length` numbers in chunks. Yields each chunk's first word and its length."""
    whole, rest = divmod(length, WORD * kernel.lanes)
    if whole:
        with kernel.loop(whole) as run:
            yield run * kernel.lanes, WORD * kernel.lanes
    if rest:
        yield whole * kernel.lanes, rest


def _padded_to(element: Expr, lanes: int) -> Expr:
    """Widens a vector by repeating its last lane."""
    if element.lanes == lanes:
        return element
    return element.shuffle([min(lane, element.lanes - 1) for lane in range(lanes)])
