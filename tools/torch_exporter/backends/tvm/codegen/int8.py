"""Products of bytes, for `quantize`. Four of them travel in each int32, a word.

Weights are rounded when linking, with a step for each column. Inputs are rounded in each call, with
a range for each row or image, so that no item of a batch affects another.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tvm import tirx

from torch_exporter.backends.tvm import packing
from torch_exporter.backends.tvm.codegen import tiles
from torch_exporter.backends.tvm.codegen.elements import Element, type_name
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, Variable
from torch_exporter.backends.tvm.codegen.method import Method, is_dense
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, chunks, product
from torch_exporter.backends.tvm.codegen.values import Nest, Value, Yield
from torch_exporter.backends.tvm.schedules import Schedule

WORD = 4
# Unrolled, LLVM would reorder the sums and run out of registers. The panels stay in the cache.
SCHEDULE = {"unroll": 1, "prefetch": 0}
_SPARE_REGISTERS = 2  # Without VNNI: for a product on its way, and a vector of ones.
_FEWEST_TERMS = 32  # With fewer, rounding the input costs more than the products save.
_MOST_TERMS = 2**31 // (255 * 64)  # More could overflow their sum.
_STEPS = 254  # Rounding the zero point may shift them by up to one more.
_NARROWEST_RANGE = 1e-30
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.
# By lanes: bytes to sums of two products, and those to sums of four.
_INSTRUCTIONS = {
    8: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    16: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}


@dataclasses.dataclass(frozen=True)
class Bytes:
    """A number is `step * (byte - zero)`."""

    words: Value
    steps: Value  # These two have the leading axes of `words`.
    zeros: Value


def suits(method: Method, weights: Value, terms: Size) -> bool:
    return (
        bool(method.scheduler.options.quantize)
        and weights.step is not None
        and weights.dtype is torch.float32
        and _FEWEST_TERMS <= terms <= _MOST_TERMS
    )


def rounded(method: Method, x: Value, leading: int, padded: Value | None = None) -> Bytes:
    """With a range for each index of the leading axes. `padded` is x amid zeros, to use instead."""
    if padded:
        return _rounded(method, padded, *_ranges(method, x, leading))
    # Attention has three products of one input.
    if (x, leading) not in method.in_bytes:
        method.in_bytes[x, leading] = _rounded(method, x, *_ranges(method, x, leading))
    known: Bytes = method.in_bytes[x, leading]
    return known


def product_nest(
    method: Method,
    left: Bytes,
    right: Value,
    batch_axes: int,
    schedule: Schedule,
    range_of: Callable[[Index], Index] = lambda at: at[:-1],
) -> Nest:
    """As `tiles.product_nest`. `range_of` finds the left's step for an index of the result."""
    words = method.prepared(packing.int8_words, right, batch_axes)
    factors = method.prepared(packing.int8_factors, right, batch_axes)
    factors = factors.expand([2, *left.words.shape[:batch_axes], right.shape[-1]])
    machine = method.scheduler.machine
    dot_plus, spare = (_vnni_dot_plus, 0) if machine.has_vnni else (_dot_plus, _SPARE_REGISTERS)
    tiling = tiles.Tiling.of(schedule, machine, spare)
    multiply = tiles.product_nest(method, left.words, words, batch_axes, tiling, dot_plus)

    def nest(kernel: Kernel, give: Yield) -> None:
        def scale(at: Index, total: Element) -> None:
            size, weights = (factors.at(kernel, [n, *at[:batch_axes], at[-1]]) for n in (0, 1))
            step, zero = (each.at(kernel, range_of(at)) for each in (left.steps, left.zeros))
            give(at, (total.to(torch.float32) * size - zero * weights) * step)

        multiply(kernel, scale)

    return nest


def _ranges(method: Method, x: Value, leading: int) -> tuple[Value, Value]:
    method.store(x)
    outer, inner = x.shape[:leading], x.shape[leading:]
    if len(inner) > 1 and is_dense(x, range(x.rank)):
        address, first = x.address, [0] * len(inner)
        inner = (product(inner),)
        x = Value(
            (*outer, *inner), x.dtype, lambda at: address([*at[:-1], *first]) + at[-1], x.buffer
        )
    buffers = [Buffer(torch.float32, product(outer)) for _ in range(2)]
    (steps, zeros), kernel = (Value.stored(each, outer) for each in buffers), method.kernel()
    lanes = 4 * kernel.lanes  # Enough for the vectors not to wait for each other.
    with kernel.tasks(outer, x.numel * 2) as index:
        low, high, flaws = (Variable(kernel, torch.float32, lanes, 0) for _ in range(3))
        with kernel.loops(inner[:-1]) as middle:
            for position, _ in kernel.vectors(inner[-1], lanes):
                each = _filled_up(x.at(kernel, [*index, *middle, position]), lanes)
                low.set((each < low.get()).pick(each, low.get()))
                high.set((each > high.get()).pick(each, high.get()))
                flaws.set(each.times_plus(0, flaws.get()))  # NaN, unless all are finite.
        lowest = low.get().across_lanes(lambda a, b: (a < b).pick(a, b))
        highest = high.get().across_lanes(lambda a, b: (a > b).pick(a, b))
        step = (highest / _STEPS - lowest / _STEPS).maximum(_NARROWEST_RANGE)
        steps.put(kernel, index, step + flaws.get().across_lanes(Element.__add__))
        zeros.put(kernel, index, 0.5 - lowest / step + _ROUNDER - _ROUNDER)
    method.call(kernel, *buffers, name="int8_ranges")
    return steps, zeros


def _rounded(method: Method, x: Value, steps: Value, zeros: Value) -> Bytes:
    *outer, depth = x.shape
    shape = [*outer, chunks(depth, WORD)]
    buffer, kernel = Buffer(torch.int32, product(shape)), method.kernel()
    words = Value.stored(buffer, shape)
    with kernel.tasks(outer, x.numel * 4) as index:
        inverse = 1 / steps.at(kernel, index[: steps.rank])
        shift = zeros.at(kernel, index[: steps.rank]) + _ROUNDER
        for start, lanes in _runs(kernel, depth):
            each = x.at(kernel, [*index, start * WORD + kernel.lane(lanes)])
            count = chunks(lanes, WORD)
            bits = each.times_plus(inverse, shift).bits_as(torch.int32)
            # The weights that meet the filling are 0.
            as_bytes = _filled_up(bits.to(torch.uint8), count * WORD).spread(count * WORD)
            joined = tirx.reinterpret(type_name(torch.int32, count), as_bytes)
            words.put(
                kernel,
                [*index, start + kernel.lane(count)],
                kernel.bind(joined, torch.int32, count),
            )
    method.call(kernel, buffer, name="int8_input")
    return Bytes(words, steps, zeros)


def _runs(kernel: Kernel, length: int) -> Iterator[tuple[Size, int]]:
    """Covers so many numbers: the first word of each run, and how many numbers it has."""
    whole, rest = divmod(length, WORD * kernel.lanes)
    if whole:
        with kernel.loop(whole) as run:
            yield run * kernel.lanes, WORD * kernel.lanes
    if rest:
        yield whole * kernel.lanes, rest


def _filled_up(element: Element, lanes: int) -> Element:
    """By repeating its last lane."""
    if element.lanes == lanes:
        return element
    return element.take([min(lane, element.lanes - 1) for lane in range(lanes)])


def _as_bytes(words: Element, lanes: int) -> Any:
    return tirx.reinterpret(type_name(torch.int8, WORD * lanes), words.spread(lanes))


def _vnni_dot_plus(unsigned: Element, signed: Element, total: Element) -> Element:
    lanes = total.lanes
    as_bytes = [_as_bytes(each, lanes) for each in (unsigned, signed)]
    sums = tirx.call_llvm_pure_intrin(
        type_name(torch.int32, lanes), "llvm.x86.avx512.vpdpbusd.512", total.expr, *as_bytes
    )
    return total.block.bind(sums, torch.int32, lanes)


def _dot_plus(unsigned: Element, signed: Element, total: Element) -> Element:
    lanes = total.lanes
    in_twos, in_fours = _INSTRUCTIONS[lanes]
    as_bytes = [_as_bytes(each, lanes) for each in (unsigned, signed)]
    pairs = tirx.call_llvm_pure_intrin(type_name(torch.int16, 2 * lanes), in_twos, *as_bytes)
    ones = tirx.Broadcast(tirx.IntImm("int16", 1), 2 * lanes)
    sums = tirx.call_llvm_pure_intrin(type_name(torch.int32, lanes), in_fours, pairs, ones)
    return total.block.bind(tirx.Add(total.expr, sums), torch.int32, lanes)
