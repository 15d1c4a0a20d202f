"""The loop nest of a matmul on a CPU: blocks of rows, panels of columns, and register tiles."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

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
    work_per_term = 1  # This is more where one term stands for many products.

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

    def multiply(
        self,
        kernel: Kernel,
        tiling: Tiling,
        width: int,
        rows: Sequence[Pointer],
        columns: Sequence[Pointer],
        results: Sequence[Pointer],
        prefetch: Callable[[Size, int], None] | None,
    ) -> None:
        """Writes the microkernel for one tile. `width` is that of the right side's panels."""
        microkernel = Microkernel(tiling, self.depth, width, self.multiply_add)
        microkernel.write(kernel, rows, columns, results, prefetch=prefetch)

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
    wide = dataclasses.replace(tall, rows=min(tall.rows, _FEW_ROWS), vectors=max(tall.vectors, 4))
    may_be_few = -bound(-rows) <= _FEW_ROWS and bound(right.columns) >= 4 * wide.width

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CpuKernel)
        if not may_be_few or bound(rows) <= _FEW_ROWS:
            _Writer(kernel, left, right, wide if may_be_few else tall).write(emit)
            return
        are_few = kernel.number(rows) <= _FEW_ROWS
        for condition, tiling in ((are_few, wide), (~are_few, tall)):
            with kernel.when(condition):
                _Writer(kernel, left, right, tiling).write(emit)

    return loop_nest


@dataclasses.dataclass(frozen=True)
class _Tile:
    """The rows of one register tile, within the loops of a matmul."""

    item: Index  # Its index in the batch.
    first: Size
    count: Size
    number: Size  # Its place in its block.
    pointer_to: Callable[[Size], Pointer]  # Returns where a row of the left side starts.


class _Writer:
    def __init__(
        self, kernel: CpuKernel, left: LeftSide, right: PackedMatrices, tiling: Tiling
    ) -> None:
        self.kernel, self.left, self.right, self.tiling = kernel, left, right, tiling
        self.tiles = RowTiles(prod(left.rows), tiling.rows)
        self.terms = prod(length for length, _ in left.depth)
        self.most_tiles = _tiles_in_block(kernel, left, tiling)

    def write(self, emit: Emit) -> None:
        kernel, left, right, sink = self.kernel, self.left, self.right, self.kernel.pixel_sink
        blocks, per_block = kernel.even_chunks(self.tiles.count, self.most_tiles)
        runs = ceil_div(right.columns, self.tiling.width)
        products = prod(left.batch) * self.tiles.rows * right.columns * self.terms
        work = quotient(products * left.work_per_term, 4)
        # A convolution's groups lie side by side in each row, so they share a block's cache lines.
        outer = [blocks, *left.batch] if right.is_weight else [*left.batch, blocks]
        counts = [*outer, 1 if sink else runs, per_block]
        with kernel.on_each_thread(counts, work):
            capacity = self.most_tiles * self.tiling.rows * left.scratch_length
            prepared = kernel.scratch(left.dtype, max(capacity, 1))
            when_block_changes = kernel.when_changed()
            with kernel.parallel_loops(counts, work) as (*at, run, number):
                block, *item = at if right.is_weight else [at[-1], *at[:-1]]
                start, first, after, end = (
                    self.tiles.start(kernel, block * per_block + each)
                    for each in (0, number, number + 1, per_block)
                )

                def pointer_to(row: Size) -> Pointer:
                    if left.scratch_length:
                        return Pointer(prepared, (row - start) * left.scratch_length)
                    return Pointer.to(left.value, self._index(item, row))

                if left.scratch_length:
                    is_new = when_block_changes(offset_in(outer, at))
                    with is_new, kernel.outlined(), kernel.loop(end - start) as n:
                        left.prepare(kernel, self._index(item, start + n), pointer_to(start + n))
                tile = _Tile(item, first, after - first, number, pointer_to)
                if not sink:
                    self._multiply(emit, tile, run)
                    return
                sink.begin()
                with kernel.loop(runs) as each:
                    self._multiply(emit, tile, each)
                with kernel.loop(tile.count) as n:
                    sink.finish(first + n)

    def _index(self, item: Index, row: Size) -> Index:
        return [*item, *self.kernel.unravel(row, self.left.rows)]

    def _multiply(self, emit: Emit, tile: _Tile, run: Size) -> None:
        """Computes the tile's rows for the `run`-th run of columns, and emits them."""
        kernel, left, right, width = self.kernel, self.left, self.right, self.tiling.width
        sums = scratch(kernel, left.dtype, self.tiling.rows * width)
        for numbers in self.tiles.each_height(kernel, tile.count):
            columns = right.pointers(kernel, tile.item, run, self.tiling)
            prefetch = functools.partial(self._prefetch, columns[0] + self.terms * width, tile)
            left.multiply(
                kernel,
                self.tiling,
                right.width,
                [tile.pointer_to(tile.first + n) for n in numbers],
                columns,
                [sums + n * width for n in range(len(numbers))],
                prefetch if self.tiling.prefetch and right.is_weight else None,
            )
        start, lanes = run * width, self.tiling.epilogue_lanes
        with kernel.loop(tile.count) as n:
            index, row = self._index(tile.item, tile.first + n), tile.pointer_to(tile.first + n)
            for column, _ in kernel.chunk_vectors(start, right.columns, width, lanes):
                at = [*index, start + column]
                emit(at, left.finish(kernel, at, sums.load(kernel, n * width + column), row))

    def _prefetch(self, next_columns: Pointer, tile: _Tile, term: Size, count: int) -> None:
        """Fetches the tile's share of the next run of columns, a part for each `count` terms."""
        tiles = max(self.kernel.ranges.typical(self.tiles.count), 1)
        tiles = 1 if self.tiling.rows <= _FEW_ROWS else tiles
        share = ceil_div(count * self.tiling.width, tiles // ceil_div(tiles, self.most_tiles))
        start = next_columns + quotient((tile.number * self.terms + term) * share, count)
        for ahead in range(0, share, CACHE_LINE // start.buffer.dtype.itemsize):
            self.kernel.prefetch(start.buffer, start.offset + ahead)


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
