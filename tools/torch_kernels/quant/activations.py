"""Dynamic asymmetric quantization of activations to uint8, packed four to an int32 (a word).

Each row or image has its own scale and zero point, so that no item of a batch affects another.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import torch
from tvm import tirx

from torch_kernels.ir import Expr, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.sizes import ceil_div, prod, quotient
from torch_kernels.ir.target import Convolution
from torch_kernels.ir.values import channels_last
from torch_kernels.ir.vector_math import ROUNDER

WORD = 4
_LEVELS = 254  # This is not 255, since rounding the zero point may add one.
_NARROWEST_RANGE = 1e-30
_PARTS = 16  # Threads share the search for an image's range in this many parts.

Read = Callable[[Size], Expr]  # Returns the elements of a row at a position.


@dataclasses.dataclass(frozen=True)
class Quantized:
    """Images whose elements are `scale * (byte - zero_point)`."""

    words: Value
    scales: Value  # These two have an element for each image.
    zero_points: Value


def range_of(kernel: Kernel, read: Read, length: Size) -> tuple[Expr, Expr]:
    """Returns the least and the greatest of 0 and a row. The first is NaN unless all are finite."""
    lanes = 2 * kernel.lanes  # Independent accumulators hide the latency.
    low, high, poison = (Variable(kernel, torch.float32, lanes, 0) for _ in range(3))
    for position, _ in kernel.vectors(length, lanes):
        each = _padded_to(read(position), lanes)
        low.set(_lesser(each, low.get()))
        high.set(_greater(each, high.get()))
        poison.set(each.mul_add(0, poison.get()))
    lowest = low.get().reduce_lanes(_lesser) + poison.get().reduce_lanes(Expr.__add__)
    return lowest, high.get().reduce_lanes(_greater)


def scale_and_zero_point(lowest: Expr, highest: Expr) -> tuple[Expr, Expr]:
    scale = (highest * (1 / _LEVELS) - lowest * (1 / _LEVELS)).maximum(_NARROWEST_RANGE)
    return scale, 0.5 - lowest * (1 / scale) + ROUNDER - ROUNDER


def to_bytes(x: Expr, scale: Expr, zero_point: Expr) -> Expr:
    return x.mul_add(1 / scale, zero_point + ROUNDER).bitcast(torch.int32).to(torch.uint8)


def words_of(
    kernel: Kernel, read: Read, length: int, scale: Expr, zero_point: Expr
) -> Iterator[tuple[Size, Expr]]:
    """Opens a loop that quantizes a row, and yields vectors of words with their positions."""
    for start, lanes in _word_chunks(kernel, length):
        each, count = read(start * WORD + kernel.lane(lanes)), ceil_div(lanes, WORD)
        # The padding does no harm, since the weights that it meets are 0.
        as_bytes = _padded_to(to_bytes(each, scale, zero_point), count * WORD)
        joined = tirx.reinterpret(type_name(torch.int32, count), as_bytes.broadcast(count * WORD))
        yield start + kernel.lane(count), kernel.bind(joined, torch.int32, count)


def quantize_images(method: Method, convolution: Convolution) -> Quantized:
    """Returns the convolution's input with its padding, as (batch, positions..., word)."""
    order = channels_last(convolution.x.rank)
    x = method.materialize(convolution.x)
    x = x if x.is_dense(method.order(x)) and method.order(x)[0] == 0 else method.copy(x, order)
    scales, zero_points = _image_parameters(method, x)
    padded = convolution.window.padded(method, x, convolution.out.shape[2:]).permute(order)
    *outer, depth = padded.shape
    words, kernel = Value.allocate(torch.int32, [*outer, ceil_div(depth, WORD)]), method.kernel()
    with kernel.parallel_loops(outer, padded.numel * 4) as index:
        parameters = (each.load(kernel, index[:1]) for each in (scales, zero_points))
        for position, vector in words_of(
            kernel, lambda at: padded.load(kernel, [*index, at]), depth, *parameters
        ):
            words.store(kernel, [*index, position], vector)
    method.call(kernel, words, name="int8_input")
    return Quantized(words, scales, zero_points)


def _image_parameters(method: Method, x: Value) -> tuple[Value, Value]:
    """Returns the scale and the zero point of each image, which must be contiguous in memory."""
    batch, length, kernel = x.shape[0], prod(x.shape[1:]), method.kernel()
    ranges = Value.allocate(torch.float32, [batch, _PARTS, 2])

    def read(start: Size, position: Size) -> Expr:
        assert x.buffer
        return kernel.load(x.buffer, start + position)

    with kernel.parallel_loops([batch, _PARTS], x.numel * 2) as (item, part):
        start, end = (quotient(length * each, _PARTS) for each in (part, part + 1))
        first = x.address([item, *[0] * (x.rank - 1)]) + start
        for side, each in enumerate(range_of(kernel, functools.partial(read, first), end - start)):
            ranges.store(kernel, [item, part, side], each)
    scales, zero_points = (Value.allocate(torch.float32, [batch]) for _ in range(2))
    with kernel.loop(batch) as item:
        lows, highs = (ranges.load(kernel, [item, kernel.lane(_PARTS), side]) for side in (0, 1))
        found = scale_and_zero_point(lows.reduce_lanes(Expr.minimum), highs.reduce_lanes(_greater))
        for value, each in zip((scales, zero_points), found, strict=True):
            value.store(kernel, [item], each)
    method.call(kernel, scales, zero_points, ranges, name="int8_ranges")
    return scales, zero_points


def _lesser(first: Expr, second: Expr) -> Expr:
    return (first < second).select(first, second)


def _greater(first: Expr, second: Expr) -> Expr:
    return (first > second).select(first, second)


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
