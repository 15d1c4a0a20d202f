"""The register-tiled matmul that linear layers, convolution and attention share on a CPU.

A tile of the result stays in registers. It accumulates rows of the left matrix, read in place,
times a panel of the right one. A panel is a few columns, packed to be contiguous.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import torch

from torch_kernels import packing
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Buffer, Emit, Expr, Index, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, equal, is_static, offset_in, prod, quotient, try_int
from torch_kernels.ir.values import LoopNest

_MOST_ROWS = 8  # Each row takes a general register for its address.
_CACHE_LINE = 64
MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int  # The tile's height.
    vectors: int  # The tile's width, in vector registers.
    unroll: int  # How many terms each pass of the innermost loop adds, at most.
    block_kb: int  # This much of the left matrix meets every panel before the next block starts.
    prefetch: int  # Whether the next panel is fetched while this one is used.

    @classmethod
    def of(cls, schedule: Schedule, cpu: Cpu, spare_registers: int = 0) -> Self:
        # Beside the tile, registers hold a row of the panel and one number of the left matrix.
        vectors = schedule["vectors"]
        registers = cpu.registers - spare_registers
        rows = min((registers - 1) // vectors - 1, _MOST_ROWS) - schedule["fewer_rows"]
        others = (schedule[knob] for knob in ("unroll", "block_kb", "prefetch"))
        return cls(max(rows, 1), vectors, *others)


def knob_choices(cpu: Cpu) -> Mapping[str, Sequence[int]]:
    return {
        "vectors": range(1, 4 if cpu.registers <= 16 else 7),
        "fewer_rows": (0, 1, 2),
        "unroll": (1, 2, 4, 8),
        "block_kb": (16, 48, 192, 512, 4096),
        "prefetch": (0, 1),
    }


def default_schedule(cpu: Cpu, columns: int) -> dict[str, int]:
    vectors = min(2 if cpu.registers <= 16 else 4, ceil_div(max(columns, 1), cpu.lanes))
    return {"vectors": vectors, "fewer_rows": 0, "unroll": 4, "block_kb": 192, "prefetch": 1}


def lanes_of(float32_lanes: int, dtype: torch.dtype) -> int:
    return float32_lanes * 4 // max(compute_dtype(dtype).itemsize, 4)


def panels(method: Method, matrices: Value, batch_axes: int, width: int) -> Value:
    """Returns what `packing.panels` does: at link time for a weight, and otherwise in a kernel."""
    if matrices.is_weight:
        return method.precompute(packing.panels, matrices, batch_axes, width)
    matrices, dtype = method.readable(matrices), compute_dtype(matrices.dtype)
    *outer, columns = matrices.shape
    counts = [*outer[:batch_axes], ceil_div(columns, width), *outer[batch_axes:]]
    packed, kernel = Value.allocate(dtype, [*counts, width]), method.kernel()
    with kernel.parallel_loops(counts, packed.numel * (matrices.cost + 4)) as index:
        start, row = index[batch_axes] * width, [*index[:batch_axes], *index[batch_axes + 1 :]]
        count = kernel.chunk_length(start, columns, width)
        if count != width:
            packed.store(kernel, [*index, kernel.lane(width)], kernel.number(0))
        for column, _ in kernel.vectors(count):
            packed.store(kernel, [*index, column], matrices.load(kernel, [*row, start + column]))
    method.call(kernel, packed, name="pack")
    return packed


@dataclasses.dataclass(frozen=True)
class Pointer:
    """The address at which a matrix starts."""

    buffer: Buffer
    offset: Size

    @classmethod
    def to(cls, value: Value, leading: Index) -> Self:
        """Points to the first element of `value[leading]`."""
        assert value.buffer
        return cls(value.buffer, value.address([*leading, *[0] * (value.rank - len(leading))]))


def multiply_tile(
    kernel: Kernel,
    rows: Sequence[Pointer],
    depth: Sequence[tuple[Size, Size]],
    panel: Pointer,
    result: Pointer,
    result_stride: Size,
    tiling: Tiling,
    prefetch: Callable[[Size, int], None] | None = None,
    multiply_add: MultiplyAdd = Expr.mul_add,
) -> None:
    """Writes the microkernel. `depth` has each summed axis's length, and its stride in a row."""
    dtype, vectors = result.buffer.dtype, tiling.vectors
    lanes = lanes_of(kernel.lanes, dtype)
    width, lane = lanes * vectors, kernel.lane(lanes)
    totals = [[Variable(kernel, dtype, lanes, 0) for _ in range(vectors)] for _ in rows]
    lengths, strides = zip(*_merged_axes(depth), strict=True)

    def accumulate(index: Index) -> None:
        start = panel.offset + offset_in(lengths, index) * width + lane
        columns = [kernel.load(panel.buffer, start + each * lanes) for each in range(vectors)]
        offset_in_row = sum(at * stride for at, stride in zip(index, strides, strict=True))
        for row, row_totals in zip(rows, totals, strict=True):
            factor = kernel.load(row.buffer, row.offset + offset_in_row)
            for column, total in zip(columns, row_totals, strict=True):
                total.set(multiply_add(factor, column, total.get()))

    factors = range(2, tiling.unroll + 1) if is_static(lengths[-1]) else ()
    unroll = max((each for each in factors if lengths[-1] % each == 0), default=1)
    with kernel.loops([*lengths[:-1], quotient(lengths[-1], unroll)]) as (*outer, group):
        if prefetch:
            prefetch(offset_in(lengths, [*outer, group * unroll]), unroll)
        # LLVM unrolls this short loop.
        with kernel.loop(unroll) as step:
            accumulate([*outer, group * unroll + step])
    for number, row_totals in enumerate(totals):
        for vector, total in enumerate(row_totals):
            offset = result.offset + number * result_stride + vector * lanes + lane
            kernel.store(result.buffer, offset, total.get())


def _merged_axes(depth: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    """Merges axes that are adjacent in memory, so that they take one loop."""
    axes: list[tuple[Size, Size]] = []
    for length, stride in (each for each in depth if each[0] != 1):
        outer = axes.pop()[0] if axes and equal(axes[-1][1], length * stride) else 1
        axes.append((try_int(outer * length), stride))
    return axes or [(1, 0)]


def tiled_matmul(
    method: Method,
    cpu: Cpu,
    left: Value,
    right: Value,
    batch_axes: int,
    tiling: Tiling,
    multiply_add: MultiplyAdd = Expr.mul_add,
) -> LoopNest:
    """Returns the loop nest of a matmul, which emits (batch..., rows..., column).

    `left` is (batch..., rows..., depth...) and in memory. `right` is (batch..., depth..., columns),
    and its batch axes may have length 1.
    """
    assert left.buffer and left.dtype is compute_dtype(left.dtype)
    lanes = lanes_of(cpu.lanes, left.dtype)
    width, columns = lanes * tiling.vectors, right.shape[-1]
    depth_axes = right.rank - batch_axes - 1
    batch, row_shape = left.shape[:batch_axes], left.shape[batch_axes:-depth_axes]
    depth = list(zip(left.shape[-depth_axes:], left.strides()[-depth_axes:], strict=True))
    rows, terms = prod(row_shape), prod(left.shape[-depth_axes:])
    packed = panels(method, right, batch_axes, width)
    packed = packed.expand([*batch, *packed.shape[batch_axes:]])

    height = min(tiling.rows, max(method.ranges.upper_bound(rows), 1))
    tiles, typical = ceil_div(rows, height), method.ranges.typical
    # Windows overlap, so a row may add far fewer bytes than it has terms.
    all_rows = max(typical(rows * prod(batch)), 1)
    row_length = min(typical(terms), typical(left.buffer.length) // all_rows)
    blocks = ceil_div(tiles, max(tiling.block_kb * 1024 // (height * max(row_length, 1) * 4), 1))
    tiles_per_block = max(typical(tiles) // max(typical(blocks), 1), 1)
    # Tiles are compiled in a few heights, so that the last one wastes little.
    if is_static(rows):
        heights = sorted({rows % height or height, height})
    else:
        heights = sorted({ceil_div(height, 3), ceil_div(2 * height, 3), height})

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CpuKernel)
        if is_static(blocks):
            per_block = ceil_div(tiles, blocks)
        else:
            ratio = kernel.number(tiles + blocks - 1) / kernel.number(blocks).maximum(1)
            per_block = kernel.as_index(ratio)
        counts = [*batch, blocks, ceil_div(columns, width), per_block]
        work = prod(batch) * rows * columns * terms
        with kernel.parallel_loops(counts, quotient(work, 4)) as (*at, block, panel, number):
            first = (block * per_block + number) * height
            row_count = kernel.at_most(rows - first, height)
            right_panel = Pointer.to(packed, [*at, panel])
            tile = Pointer(kernel.scratch(left.dtype, height * width), 0)

            def prefetch(term: Size, count: int) -> None:
                # The tiles of a block each fetch their share of the next panel.
                share = ceil_div(count * width, tiles_per_block)
                done = quotient(number * terms * share + term * share, count)
                start = right_panel.offset + terms * width + done
                for ahead in range(0, share, _CACHE_LINE // right_panel.buffer.dtype.itemsize):
                    kernel.prefetch(right_panel.buffer, start + ahead)

            for fewest, count in zip([0, *heights], heights, strict=False):
                here = kernel.number(row_count)
                with kernel.when((here > fewest) & (here <= count)), kernel.outlined():
                    # Rows past the end repeat the last one.
                    numbers = [first + row for row in range(count)]
                    if not is_static(rows):
                        valid = fewest + 1
                        numbers[valid:] = [kernel.at_most(n, rows - 1) for n in numbers[valid:]]
                    indices = [[*at, *kernel.unravel(n, row_shape)] for n in numbers]
                    starts = [Pointer.to(left, index) for index in indices]
                    fetch = prefetch if tiling.prefetch and right.is_weight else None
                    multiply_tile(
                        kernel, starts, depth, right_panel, tile, width, tiling, fetch, multiply_add
                    )
            with kernel.loop(row_count) as row:
                where = kernel.unravel(first + row, row_shape)
                count = kernel.chunk_length(panel * width, columns, width)
                for column, _ in kernel.vectors(count, lanes):
                    element = kernel.load(tile.buffer, row * width + column)
                    emit([*at, *where, panel * width + column], element)

    return loop_nest
