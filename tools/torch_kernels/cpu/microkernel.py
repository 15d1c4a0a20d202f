"""The register tile that matmul, convolution and attention share on a CPU.

A tile of the result stays in registers. It accumulates a few rows of the left matrix times a few
columns of the right one, which is packed in panels so that those columns are contiguous.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Self

import torch

from torch_kernels import packing
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Buffer, Expr, Index, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, equal, is_static, offset_in, quotient, try_int
from torch_kernels.packing import PANEL_WIDTH

CACHE_LINE = 64
_MOST_ROWS = 8  # Each row takes a general register for its address.
MultiplyAdd = Callable[[Expr, Expr, Expr], Expr]


@dataclasses.dataclass(frozen=True)
class Tiling:
    rows: int  # The tile's height.
    vectors: int  # The tile's width, in vector registers.
    lanes: int  # How many elements each of those holds.
    unroll: int  # How many terms each pass of the innermost loop adds, at most.
    block_kb: int  # This much of the left matrix meets every panel before the next block starts.
    prefetch: int  # Whether the next panel is fetched while this one is used.

    @classmethod
    def of(cls, schedule: Schedule, cpu: Cpu, lanes: int, spare_registers: int = 0) -> Self:
        # Beside the tile, registers hold a row of the panel and one number of the left matrix.
        vectors = schedule["vectors"]
        registers = cpu.registers - spare_registers
        rows = min((registers - 1) // vectors - 1, _MOST_ROWS) - schedule["fewer_rows"]
        others = (schedule[knob] for knob in ("unroll", "block_kb", "prefetch"))
        return cls(max(rows, 1), vectors, lanes, *others)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def epilogue_lanes(self) -> int:
        """Two or three registers at a time hide the latency of a function such as exp."""
        return self.lanes * (2 if self.vectors % 2 == 0 else min(self.vectors, 3))


def knob_choices(cpu: Cpu) -> Mapping[str, Sequence[int]]:
    return {
        "vectors": range(1, 4 if cpu.registers <= 16 else 7),
        "fewer_rows": (0, 1, 2),
        "unroll": (1, 2, 4, 8),
        "block_kb": (0, 16, 48, 192, 512, 4096),
        "prefetch": (0, 1),
    }


@dataclasses.dataclass(frozen=True)
class Pointer:
    """The address at which a row or a column starts."""

    buffer: Buffer
    offset: Size

    @classmethod
    def to(cls, value: Value, leading: Index) -> Self:
        """Points to the first element of `value[leading]`."""
        assert value.buffer
        return cls(value.buffer, value.address([*leading, *[0] * (value.rank - len(leading))]))

    def __add__(self, elements: Size) -> "Pointer":
        return Pointer(self.buffer, self.offset + elements)

    def load(self, kernel: Kernel, position: Size) -> Expr:
        return kernel.load(self.buffer, self.offset + position)

    def store(self, kernel: Kernel, position: Size, element: Expr) -> None:
        kernel.store(self.buffer, self.offset + position, element)


@dataclasses.dataclass(frozen=True)
class PackedMatrices:
    """The right side of a matmul."""

    panels: Value  # It is (batch..., panel, depth..., width).
    batch_axes: int
    columns: Size
    is_weight: bool

    @classmethod
    def of(cls, method: Method, matrices: Value, batch_axes: int) -> Self:
        """Packs (batch..., depth..., columns): a weight at link time, and all else in a kernel."""
        columns = matrices.shape[-1]
        is_narrow = method.ranges.upper_bound(columns) <= PANEL_WIDTH // 2
        width = PANEL_WIDTH // 2 if is_narrow else PANEL_WIDTH
        if matrices.is_weight:
            panels = method.precompute(packing.panels, matrices, batch_axes, width)
        else:
            panels = _pack(method, method.readable(matrices), batch_axes, width)
        return cls(panels, batch_axes, columns, matrices.is_weight)

    @property
    def width(self) -> int:
        return int(self.panels.shape[-1])

    def lanes(self, cpu: Cpu) -> int:
        itemsize = compute_dtype(self.panels.dtype).itemsize
        return min(cpu.lanes * 4 // max(itemsize, 4), self.width)

    def locate(self, kernel: Kernel, tile: Size, tiling: Tiling) -> list[tuple[Size, Size]]:
        """Returns where each vector of the `tile`-th run of columns starts: (panel, column)."""
        count = self.panels.shape[self.batch_axes]
        reach = ceil_div(self.columns, tiling.width) * tiling.width
        places = []
        for start in range(0, tiling.width, tiling.lanes):
            if tiling.width % self.width == 0:
                panel = tile * (tiling.width // self.width) + start // self.width
            else:
                panel = quotient(tile * tiling.width + start, self.width)
            column = try_int(tile * tiling.width + start - panel * self.width)
            if not (is_static(reach) and reach <= count * self.width):
                panel = kernel.at_most(panel, count - 1)  # Those past the end repeat the last.
            places.append((panel, column))
        return places

    def pointers(self, kernel: Kernel, item: Index, tile: Size, tiling: Tiling) -> list[Pointer]:
        """Returns what `locate` does as addresses, for the matrix at the batch index `item`."""
        item = [0 if n == 1 else at for n, at in zip(self.panels.shape, item, strict=False)]
        places = self.locate(kernel, tile, tiling)
        return [Pointer.to(self.panels, [*item, panel]) + column for panel, column in places]


def _pack(method: Method, matrices: Value, batch_axes: int, width: int) -> Value:
    """Does what `packing.panels` does, in a kernel."""
    *outer, columns = matrices.shape
    counts = [*outer[:batch_axes], ceil_div(columns, width), *outer[batch_axes:]]
    packed = Value.allocate(compute_dtype(matrices.dtype), [*counts, width])
    kernel = method.kernel()
    with kernel.parallel_loops(counts, packed.numel * (matrices.cost + 4)) as index:
        start, row = index[batch_axes] * width, [*index[:batch_axes], *index[batch_axes + 1 :]]
        if not is_static(columns) or columns % width:
            packed.store(kernel, [*index, kernel.lane(width)], kernel.number(0))
        for column, _ in kernel.chunk_vectors(start, columns, width):
            packed.store(kernel, [*index, column], matrices.load(kernel, [*row, start + column]))
    method.call(kernel, packed, name="pack")
    return packed


@dataclasses.dataclass(frozen=True)
class RowTiles:
    """Splits rows into tiles. The last two share their rows, since a very low tile is slow."""

    rows: Size
    height: int

    @property
    def count(self) -> Size:
        return ceil_div(self.rows, self.height)

    @property
    def _short(self) -> int:
        return 1 if self.height == 2 else int(ceil_div(2 * self.height, 3))

    def start(self, kernel: Kernel, tile: Size) -> Size:
        """Returns the tile's first row. Tiles past the end start there, and so are empty."""
        rows, even = kernel.number(self.rows), kernel.number(tile * self.height)
        start = even.minimum((rows - self._short).maximum(0))
        return kernel.as_index((even < rows).select(start, rows))

    def each_height(self, kernel: CpuKernel, count: Size) -> Iterator[list[Size]]:
        """Opens a branch for each compiled height, and yields the rows of a tile of `count`."""
        heights = {self._short, self.height}
        if is_static(self.rows):
            last = max(self.rows - self._short, 0)
            starts = [*(min(each, last) for each in range(0, self.rows, self.height)), self.rows]
            heights = {end - start for start, end in itertools.pairwise(starts)}
        for fewest, height in zip([0, *sorted(heights)], sorted(heights), strict=False):
            here = kernel.number(count)
            with kernel.when((here > fewest) & (here <= height)), kernel.outlined():
                # Rows past the end repeat the last one.
                present = height if is_static(self.rows) else fewest + 1
                yield [n if n < present else kernel.at_most(n, count - 1) for n in range(height)]


@dataclasses.dataclass(frozen=True)
class Microkernel:
    tiling: Tiling
    depth: Sequence[tuple[Size, Size]]  # Each summed axis's length, and its stride in a row.
    panel_width: int
    multiply_add: MultiplyAdd = Expr.mul_add

    def write(
        self,
        kernel: Kernel,
        rows: Sequence[Pointer],
        columns: Sequence[Pointer],
        results: Sequence[Pointer],
        *,
        accumulate: bool = False,
        prefetch: Callable[[Size, int], None] | None = None,
    ) -> None:
        """Multiplies rows by vectors of columns. `prefetch` takes a run of terms as it starts."""
        lanes, lane = self.tiling.lanes, kernel.lane(self.tiling.lanes)
        places = [[row + n * lanes for n in range(len(columns))] for row in results]
        totals = [[Variable(kernel, x.buffer.dtype, lanes, 0) for x in row] for row in places]
        pairs = [x for row in zip(places, totals, strict=True) for x in zip(*row, strict=True)]
        for place, total in pairs if accumulate else ():
            total.set(place.load(kernel, lane))

        lengths, strides = zip(*_merged_axes(self.depth), strict=True)
        factors = range(2, self.tiling.unroll + 1) if is_static(lengths[-1]) else ()
        unroll = max((each for each in factors if lengths[-1] % each == 0), default=1)
        with kernel.loops([*lengths[:-1], quotient(lengths[-1], unroll)]) as (*outer, group):
            if prefetch:
                prefetch(offset_in(lengths, [*outer, group * unroll]), unroll)
            with kernel.loop(unroll) as step:  # LLVM unrolls this short loop.
                index = [*outer, group * unroll + step]
                in_panel = offset_in(lengths, index) * self.panel_width + lane
                in_row = sum(at * stride for at, stride in zip(index, strides, strict=True))
                vectors = [column.load(kernel, in_panel) for column in columns]
                for row, row_totals in zip(rows, totals, strict=True):
                    factor = row.load(kernel, in_row)
                    for vector, total in zip(vectors, row_totals, strict=True):
                        total.set(self.multiply_add(factor, vector, total.get()))
        for place, total in pairs:
            place.store(kernel, lane, total.get())


def scratch(kernel: Kernel, dtype: torch.dtype, length: Size) -> Pointer:
    return Pointer(kernel.scratch(dtype, length), 0)


def _merged_axes(depth: Sequence[tuple[Size, Size]]) -> list[tuple[Size, Size]]:
    """Merges axes that are adjacent in memory, so that they take one loop."""
    axes: list[tuple[Size, Size]] = []
    for length, stride in (each for each in depth if each[0] != 1):
        outer = axes.pop()[0] if axes and equal(axes[-1][1], length * stride) else 1
        axes.append((try_int(outer * length), stride))
    return axes or [(1, 0)]
