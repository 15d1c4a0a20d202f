"""The loop nest of a matmul on a CPU: blocks of rows, panels of columns, and register tiles."""

import dataclasses

from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.microkernel import (
    CACHE_LINE,
    Microkernel,
    PackedMatrices,
    Pointer,
    RowTiles,
    Tiling,
    scratch,
)
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Emit, Expr, Index, Kernel, LoopNest, Method, Size, Value
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, is_static, offset_in, prod, quotient

# A right side of up to this size stays in the L2 cache while each tile of rows passes by it.
_MOST_CACHED_BYTES = 2**17
_FEW_ROWS = 2  # Up to this many rows, a tile needs more columns to keep the FMA units busy.
_MOST_PREPARED_COST = 8  # Several threads may prepare the same block.


class LeftSide:
    """The left side of a matmul, which is (batch..., rows..., depth...).

    If it is in memory, its rows are read in place. Otherwise each thread computes a block of rows
    into its own scratch buffer just before it multiplies them.
    """

    spare_registers = 0  # How many vector registers `multiply_add` needs for itself.

    def __init__(self, value: Value, batch_axes: int, depth_axes: int) -> None:
        self.value, self.dtype = value, compute_dtype(value.dtype)
        self.batch, self.rows = value.shape[:batch_axes], value.shape[batch_axes:-depth_axes]
        self.depth = list(zip(value.shape, value.strides(), strict=True))[-depth_axes:]
        self.scratch_length = 0  # How many elements `prepare` writes, or 0 if it is not needed.
        if not value.buffer:
            self.depth, self.scratch_length = [(value.shape[-1], 1)], value.shape[-1]

    def element(self, kernel: Kernel, row: Index, position: Size) -> Expr:
        """Returns an element of a row in which only the last depth axis is longer than 1."""
        return self.value.load(kernel, [*row, *[0] * (self.value.rank - len(row) - 1), position])

    def prepare(self, kernel: Kernel, row: Index, prepared: Pointer) -> None:
        for position, _ in kernel.vectors(self.scratch_length):
            prepared.store(kernel, position, self.element(kernel, row, position))

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return left.mul_add(right, total)

    def finish(self, kernel: Kernel, at: Index, total: Expr, row: Pointer) -> Expr:
        """Returns the result at an index, given its sum and the row that was multiplied."""
        return total


def default_schedule(method: Method, cpu: Cpu, right: Value, itemsize: int) -> dict[str, int]:
    """Returns the heuristic's schedule. The right side's elements take `itemsize` once packed."""
    typical = method.ranges.typical
    needed = ceil_div(max(typical(right.shape[-1]), 1), cpu.lanes)
    widths = (2, 3) if cpu.registers <= 16 else (4, 3, 2)
    # The first width is the fastest, so another must save a good deal of padding.
    vectors = min(widths, key=lambda n: ceil_div(needed, n) * n * (1 if n == widths[0] else 1.08))
    is_cached = typical(right.numel) * itemsize <= _MOST_CACHED_BYTES
    blocking = {"block_kb": 0 if is_cached else 192, "prefetch": int(not is_cached)}
    return {"vectors": min(vectors, needed), "fewer_rows": 0, "unroll": 4, **blocking}


def tiled_matmul(
    method: Method, cpu: Cpu, left: LeftSide, matrices: Value, schedule: Schedule
) -> LoopNest:
    """Returns the loop nest of a matmul, which emits (batch..., rows..., column).

    `matrices` is (batch..., depth..., columns), and its batch axes may have length 1.
    """
    right = PackedMatrices.of(method, matrices, len(left.batch))
    tall = Tiling.of(schedule, cpu, right.lanes(cpu), left.spare_registers)
    rows, bound = prod(left.rows), method.ranges.upper_bound
    tall = dataclasses.replace(tall, rows=min(tall.rows, max(bound(rows), 1)))
    wide = dataclasses.replace(
        tall, rows=min(tall.rows, _FEW_ROWS), vectors=max(tall.vectors, 4), prefetch=0
    )
    may_be_few = -bound(-rows) <= _FEW_ROWS and bound(right.columns) >= 4 * wide.width

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CpuKernel)
        if not may_be_few or bound(rows) <= _FEW_ROWS:
            _write_loops(kernel, emit, left, right, wide if may_be_few else tall)
            return
        are_few = kernel.number(rows) <= _FEW_ROWS
        for condition, tiling in ((are_few, wide), (~are_few, tall)):
            with kernel.when(condition):
                _write_loops(kernel, emit, left, right, tiling)

    return loop_nest


def _write_loops(
    kernel: CpuKernel, emit: Emit, left: LeftSide, right: PackedMatrices, tiling: Tiling
) -> None:
    rows, width, typical = prod(left.rows), tiling.width, kernel.ranges.typical
    tiles, terms = RowTiles(rows, tiling.rows), prod(length for length, _ in left.depth)
    most_tiles = _tiles_in_block(kernel, left, tiling)
    blocks, per_block = kernel.even_chunks(tiles.count, most_tiles)
    typical_tiles = max(typical(tiles.count) // max(typical(blocks), 1), 1)
    microkernel = Microkernel(tiling, left.depth, right.width, left.multiply_add)
    work = quotient(prod(left.batch) * rows * right.columns * terms, 4)
    # The groups of a convolution lie side by side in each row, so they share a block's cache lines.
    counts = [blocks, *left.batch] if right.is_weight else [*left.batch, blocks]

    with kernel.on_each_thread(work):
        capacity = most_tiles * tiling.rows * left.scratch_length
        prepared = scratch(kernel, left.dtype, max(capacity, 1))
        when_block_changes = kernel.when_changed()
        all_counts = [*counts, ceil_div(right.columns, width), per_block]
        with kernel.parallel_loops(all_counts, work) as (*outer, panel, number):
            block, *item = outer if right.is_weight else [outer[-1], *outer[:-1]]
            block_start = tiles.start(kernel, block * per_block)

            def index_of(row: Size) -> Index:
                return [*item, *kernel.unravel(row, left.rows)]

            def pointer_to(row: Size) -> Pointer:
                if left.scratch_length:
                    return Pointer(prepared.buffer, (row - block_start) * left.scratch_length)
                return Pointer.to(left.value, index_of(row))

            if left.scratch_length:
                with when_block_changes(offset_in(counts, outer)), kernel.outlined():
                    end = tiles.start(kernel, (block + 1) * per_block)
                    with kernel.loop(end - block_start) as n:
                        left.prepare(kernel, index_of(block_start + n), pointer_to(block_start + n))

            first = tiles.start(kernel, block * per_block + number)
            count = tiles.start(kernel, block * per_block + number + 1) - first
            sums = scratch(kernel, left.dtype, tiling.rows * width)
            for numbers in tiles.each_height(kernel, count):
                columns = right.pointers(kernel, item, panel, tiling)

                def prefetch(term: Size, run: int, own: Pointer = columns[0]) -> None:
                    # The tiles of a block each fetch their share of the next columns.
                    share = ceil_div(run * width, typical_tiles)
                    done = quotient((number * terms + term) * share, run)
                    for ahead in range(0, share, CACHE_LINE // own.buffer.dtype.itemsize):
                        kernel.prefetch(own.buffer, own.offset + terms * width + done + ahead)

                microkernel.write(
                    kernel,
                    [pointer_to(first + n) for n in numbers],
                    columns,
                    [sums + n * width for n in range(len(numbers))],
                    prefetch=prefetch if tiling.prefetch and right.is_weight else None,
                )
            start, lanes = panel * width, tiling.epilogue_lanes
            with kernel.loop(count) as n:
                index, row = index_of(first + n), pointer_to(first + n)
                for column, _ in kernel.chunk_vectors(start, right.columns, width, lanes):
                    at = [*index, start + column]
                    emit(at, left.finish(kernel, at, sums.load(kernel, n * width + column), row))


def _tiles_in_block(kernel: Kernel, left: LeftSide, tiling: Tiling) -> int:
    typical, rows = kernel.ranges.typical, prod(left.rows)
    length = typical(prod(length for length, _ in left.depth))
    if not left.scratch_length:
        # Windows overlap, so a row may add far fewer bytes than it has terms.
        assert left.value.buffer
        all_rows = max(typical(rows * prod(left.batch)), 1)
        length = min(length, typical(left.value.buffer.length) // all_rows)
    fitting = tiling.block_kb * 1024 // (tiling.rows * max(length, 1) * left.dtype.itemsize)
    return max(min(fitting, int(ceil_div(kernel.ranges.upper_bound(rows), tiling.rows))), 1)


def can_prepare_rows(method: Method, left: Value, axis: int) -> bool:
    """Returns whether a matmul over that axis may take its left side as it is, even if lazy."""
    is_cheap = not left.producer and left.cost <= _MOST_PREPARED_COST
    return is_cheap and method.order(left)[-1] == axis and is_static(left.shape[axis])
