"""The matrix product that convolution, matmul and attention share.

A tile of the result stays in registers while it takes in rows of the left matrix, where they lie,
and a panel of the right one: so many columns, packed side by side.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch

from torch_exporter.backends.tvm import packing
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, Variable, offset_in
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import (
    Index,
    Size,
    chunks,
    is_fixed,
    plain,
    product,
    quotient,
    same,
)
from torch_exporter.backends.tvm.codegen.values import Value, Yield
from torch_exporter.backends.tvm.schedules import Machine, Schedule

_MOST_ROWS = 8  # Each takes a general register for its address.
_CACHE_LINE = 64
MultiplyAdd = Callable[[Element, Element, Element], Element]


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int
    vectors: int
    unroll: int
    block_kb: int  # Of the left matrix, which meets every panel before the next block starts.
    prefetch: int  # Whether the next panel is fetched while this one is used.

    @classmethod
    def of(cls, schedule: Schedule, machine: Machine, spare_registers: int = 0) -> Self:
        # Beside the tile, registers hold a row of the panel and one number of the left matrix.
        vectors = schedule["vectors"]
        registers = machine.registers - spare_registers
        rows = min((registers - 1) // vectors - 1, _MOST_ROWS) - schedule["fewer_rows"]
        return cls(
            max(rows, 1), vectors, *(schedule[k] for k in ("unroll", "block_kb", "prefetch"))
        )


def choices(machine: Machine) -> Mapping[str, Sequence[int]]:
    return {
        "vectors": range(1, 4 if machine.registers <= 16 else 7),
        "fewer_rows": (0, 1, 2),
        "unroll": (1, 2, 4, 8),
        "block_kb": (16, 48, 192, 512, 4096),
        "prefetch": (0, 1),
    }


def default_schedule(machine: Machine, columns: int) -> dict[str, int]:
    vectors = min(2 if machine.registers <= 16 else 4, chunks(max(columns, 1), machine.lanes))
    return {"vectors": vectors, "fewer_rows": 0, "unroll": 4, "block_kb": 192, "prefetch": 1}


def lanes_of(machine: Machine, dtype: torch.dtype) -> int:
    return machine.lanes * 4 // max(computed_as(dtype).itemsize, 4)


def panels(method: Method, matrices: Value, batch_axes: int, width: int) -> Value:
    """As `packing.panels`, when linking if it can be, and else in a kernel."""
    if matrices.step is not None:
        return method.prepared(packing.panels, matrices, batch_axes, width)
    matrices, dtype = method.readable(matrices), computed_as(matrices.dtype)
    *outer, columns = matrices.shape
    counts = [*outer[:batch_axes], chunks(columns, width), *outer[batch_axes:]]
    buffer = Buffer(dtype, product(counts) * width)
    packed, kernel = Value.stored(buffer, [*counts, width]), method.kernel()
    with kernel.tasks(counts, buffer.length * (matrices.cost + 4)) as index:
        start, row = index[batch_axes] * width, [*index[:batch_axes], *index[batch_axes + 1 :]]
        count = columns_from(kernel, start, columns, width)
        if count != width:
            kernel.store(buffer, packed.address([*index, kernel.lane(width)]), kernel.number(0))
        for column, _ in kernel.vectors(count):
            element = matrices.at(kernel, [*row, start + column])
            kernel.store(buffer, packed.address([*index, column]), element)
    method.call(kernel, buffer, name="pack")
    return packed


def columns_from(kernel: Kernel, start: Size, columns: Size, width: int) -> Size:
    is_even = is_fixed(columns) and columns % width == 0
    return width if is_even else kernel.at_most(columns - start, width)


@dataclasses.dataclass(frozen=True)
class Place:
    """Where a matrix starts."""

    buffer: Buffer
    offset: Size


def multiply_tile(
    kernel: Kernel,
    rows: Sequence[Place],
    depth: Sequence[tuple[Size, Size]],
    panel: Place,
    result: Place,
    *,
    lanes: int,
    vectors: int,
    result_stride: Size,
    unroll: int = 4,
    meanwhile: Callable[[Size, int], None] | None = None,
    multiply_add: MultiplyAdd = Element.times_plus,
) -> None:
    """`depth` has the length, and the stride in a row, of each axis that is summed over."""
    width, lane, dtype = lanes * vectors, kernel.lane(lanes), result.buffer.dtype
    totals = [[Variable(kernel, dtype, lanes, 0) for _ in range(vectors)] for _ in rows]
    lengths, strides = zip(*_joined(depth), strict=True)

    def take_in(index: Index) -> None:
        start = panel.offset + offset_in(lengths, index) * width + lane
        columns = [kernel.load(panel.buffer, start + each * lanes) for each in range(vectors)]
        along = sum(at * stride for at, stride in zip(index, strides, strict=True))
        for row, row_totals in zip(rows, totals, strict=True):
            factor = kernel.load(row.buffer, row.offset + along)
            for column, total in zip(columns, row_totals, strict=True):
                total.set(multiply_add(factor, column, total.get()))

    if is_fixed(lengths[-1]):
        unroll = max(each for each in range(1, unroll + 1) if lengths[-1] % each == 0)
    else:
        unroll = 1
    with kernel.loops([*lengths[:-1], quotient(lengths[-1], unroll)]) as (*outer, group):
        if meanwhile:
            meanwhile(offset_in(lengths, [*outer, group * unroll]), unroll)
        # LLVM unrolls so short a loop.
        with kernel.loop(unroll) as step:
            take_in([*outer, group * unroll + step])
    for number, row_totals in enumerate(totals):
        for vector, total in enumerate(row_totals):
            offset = result.offset + number * result_stride + vector * lanes + lane
            kernel.store(result.buffer, offset, total.get())


def _joined(depth: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    """Makes one loop of axes that follow each other in memory."""
    axes: list[tuple[Size, Size]] = []
    for length, stride in (each for each in depth if each[0] != 1):
        outer = axes.pop()[0] if axes and same(axes[-1][1], length * stride) else 1
        axes.append((plain(outer * length), stride))
    return axes or [(1, 0)]


def product_nest(
    method: Method,
    left: Value,
    right: Value,
    batch_axes: int,
    tiling: Tiling,
    multiply_add: MultiplyAdd = Element.times_plus,
) -> Callable[[Kernel, Yield], None]:
    """Yields (batch..., rows..., column).

    `left` is (batch..., rows..., depth...) and in memory. `right` is (batch..., depth..., columns),
    and its batch axes may have length 1.
    """
    assert left.buffer and left.dtype is computed_as(left.dtype)
    lanes = lanes_of(method.scheduler.machine, left.dtype)
    width, columns = lanes * tiling.vectors, right.shape[-1]
    depth_axes = right.rank - batch_axes - 1
    batch, row_shape = left.shape[:batch_axes], left.shape[batch_axes:-depth_axes]
    depth = list(zip(left.shape[-depth_axes:], left.strides()[-depth_axes:], strict=True))
    rows, terms = product(row_shape), product(left.shape[-depth_axes:])
    packed = panels(method, right, batch_axes, width)
    packed = packed.expand([*batch, *packed.shape[batch_axes:]])

    height = min(tiling.rows, max(method.ranges.bound(rows), 1))
    tiles = chunks(rows, height)
    # Windows overlap, so a row may add far fewer bytes than it has terms.
    all_rows = max(method.ranges.typical(rows * product(batch)), 1)
    row_length = min(
        method.ranges.typical(terms), method.ranges.typical(left.buffer.length) // all_rows
    )
    blocks = chunks(tiles, max(tiling.block_kb * 1024 // (height * max(row_length, 1) * 4), 1))
    if is_fixed(rows):
        heights = sorted({rows % height or height, height})
    else:
        heights = sorted({chunks(height, 3), chunks(2 * height, 3), height})

    def nest(kernel: Kernel, give: Yield) -> None:
        assert left.buffer and packed.buffer
        per_block = (
            chunks(tiles, blocks)
            if is_fixed(blocks)
            else kernel.position(
                kernel.number(tiles + blocks - 1) / kernel.number(blocks).maximum(1)
            )
        )
        counts = [*batch, blocks, chunks(columns, width), per_block]
        work = product(batch) * rows * columns * terms
        with kernel.tasks(counts, quotient(work, 4)) as (*at, block, panel, turn):
            first = (block * per_block + turn) * height
            present = kernel.at_most(rows - first, height)
            place = Place(packed.buffer, packed.address([*at, panel, *[0] * (depth_axes + 1)]))
            tile = Place(kernel.scratch(left.dtype, height * width), 0)

            def prefetch(term: Size, count: int) -> None:
                # The tiles of a block each fetch their share of the next panel.
                sharing = max(
                    method.ranges.typical(tiles) // max(method.ranges.typical(blocks), 1), 1
                )
                share = chunks(count * width, sharing)
                start = (
                    place.offset
                    + terms * width
                    + quotient(turn * terms * share + term * share, count)
                )
                for ahead in range(0, share, _CACHE_LINE // place.buffer.dtype.itemsize):
                    kernel.prefetch(place.buffer, start + ahead)

            for fewest, count in zip([0, *heights], heights, strict=False):
                here = kernel.number(present)
                with kernel.when((here > fewest) & (here <= count)), kernel.apart():
                    # Rows past the end repeat the last one.
                    numbers = [
                        first + row
                        if is_fixed(rows) or row <= fewest
                        else kernel.at_most(first + row, rows - 1)
                        for row in range(count)
                    ]
                    starts = [
                        [*at, *kernel.unravel(n, row_shape), *[0] * depth_axes] for n in numbers
                    ]
                    multiply_tile(
                        kernel,
                        [Place(left.buffer, left.address(start)) for start in starts],
                        depth,
                        place,
                        tile,
                        lanes=lanes,
                        vectors=tiling.vectors,
                        result_stride=width,
                        unroll=tiling.unroll,
                        meanwhile=prefetch if tiling.prefetch and right.step is not None else None,
                        multiply_add=multiply_add,
                    )
            with kernel.loop(present) as row:
                where = kernel.unravel(first + row, row_shape)
                count = columns_from(kernel, panel * width, columns, width)
                for column, _ in kernel.vectors(count, lanes):
                    element = kernel.load(tile.buffer, row * width + column)
                    give([*at, *where, panel * width + column], element)

    return nest
