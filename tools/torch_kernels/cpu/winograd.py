"""3x3 convolution by Winograd's method: 16 multiplications for 2x2 outputs, or 36 for 4x4.

One kernel takes a block of tiles through all steps, so that they stay in the cache. It transforms
the filters as it goes, which is quicker than reading four times as many weights from memory.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import torch

from torch_kernels.cpu import winograd_transforms as transforms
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
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, prod
from torch_kernels.ir.target import Convolution
from torch_kernels.ir.values import Compute, channels_last
from torch_kernels.ir.window import pad

TILE_SIZES = (0, 2, 4)  # 0 stands for direct convolution.
SCHEDULE = {"vectors": 2, "unroll": 4, "block_kb": 192, "prefetch": 1}
_FEWEST_CHANNELS = 16  # With fewer, vectors would be mostly padding.
_CHUNK_ELEMENTS = 1024  # This many filters are transformed at a time.
# Rows that lie a power of two apart would compete for the same cache sets.
_STAGGER = 16
# The transforms mix all of a tile's pixels. So an infinity turns them into NaN, and a huge value
# drowns them in its rounding error. A tile is summed directly if its outputs are this many times
# larger, on average, than both 1 and those of its smallest pixel.
_MOST_CONTRAST = 64
# The cost of transforming one number, in the multiply-adds of a matmul that take as long.
_FILTER_COST, _IMAGE_COST = 5, 12


def is_eligible(convolution: Convolution) -> bool:
    window = convolution.window
    is_3x3 = list(window.taps) == [3, 3] and {*window.stride, *window.dilation} == {1}
    is_float32 = convolution.x.dtype is torch.float32 and convolution.filters.is_weight
    # The phases of a transposed convolution share one schedule, which must suit them all.
    return is_3x3 and is_float32 and not convolution.is_phase


def default_tile(
    method: Method, convolution: Convolution, sizes: Sequence[int], direct_speed: float
) -> int:
    """Returns the cheapest of `sizes`. A direct multiply-add is `direct_speed` times as fast."""
    batch, outputs, *places = map(method.ranges.typical, convolution.out.shape)
    inputs, outputs = (
        method.ranges.typical(convolution.filters.shape[1]),
        outputs // convolution.groups,
    )

    def cost(size: int) -> float:
        if not size:
            return float(batch * prod(places) * 9 * inputs * outputs / direct_speed)
        tiles = batch * prod(ceil_div(each, size) for each in places)
        images = tiles * (inputs + outputs) * _IMAGE_COST
        return float(((tiles + _FILTER_COST) * inputs * outputs + images) * (size + 2) ** 2)

    return min(sizes, key=cost) if min(inputs, outputs) >= _FEWEST_CHANNELS else 0


def convolve(
    method: Method,
    cpu: Cpu,
    convolution: Convolution,
    filters: tuple[PackedMatrices, Compute],
    schedule: Schedule,
) -> Value:
    """`filters` are the packed filter matrices, and a function that reads them as float32."""
    out, x, size = convolution.out, convolution.x, schedule["winograd"]
    grid = [out.shape[0], *(ceil_div(each, size) for each in out.shape[2:])]
    shape = [*x.shape[:2], *(each * size + 2 for each in grid[1:])]
    x = method.contiguous(x, channels_last(4))
    image = pad(method, x, shape, [0, 0, *convolution.window.padding])
    tiling = Tiling.of(schedule, cpu, filters[0].lanes(cpu))

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CpuKernel)
        _Writer(kernel, image, *filters, out.shape, grid, size, tiling).write(emit)

    return method.loop_nest(out.shape, out.dtype, loop_nest, channels_last(4))


@dataclasses.dataclass
class _Writer:
    """Writes the kernel. A "point" is one of the (size + 2) ** 2 numbers of a transformed tile."""

    kernel: CpuKernel
    image: Value
    filters: PackedMatrices
    read_filter: Compute
    out_shape: Sequence[Size]
    grid: Sequence[Size]  # How many images there are, and tiles down and across each.
    size: int
    tiling: Tiling

    def __post_init__(self) -> None:
        self.side, self.width = self.size + 2, self.tiling.width
        self.points, self.groups = transforms.POINTS[self.size], self.filters.panels.shape[0]
        self.channels = self.image.shape[1] // self.groups
        self.group: Size = 0  # The loop variable, once `write` has opened its loop.
        longest = max(_CHUNK_ELEMENTS // self.width, _FEWEST_CHANNELS)
        even = (n for n in range(longest, longest // 3, -1) if self.channels % n == 0)
        self.chunk = next(even, min(longest, self.channels))  # Input channels at a time.
        self.chunks = ceil_div(self.channels, self.chunk)
        fitting = self.tiling.block_kb * 1024 // (self.side**2 * self.width * 4)
        most = self.kernel.ranges.upper_bound(prod(self.grid))
        self.block = max(min(fitting, most), self.tiling.rows)  # Tiles at a time.

    def write(self, emit: Emit) -> None:
        kernel, count, columns = self.kernel, self.side**2, self.filters.columns
        tiles = prod(self.grid)
        work = tiles * count * self.image.shape[1] * columns
        blocks, per_block = kernel.even_chunks(tiles, self.block)
        counts = [blocks, self.groups, ceil_div(columns, self.width)]
        with kernel.on_each_thread(counts, work):
            inputs = self._planes(self.chunks * count, self.block, self.chunk)
            filters = self._planes(count, self.chunk, self.width)
            products = self._planes(count, self.block, self.width)
            when_block_changes = kernel.when_changed()
            with kernel.parallel_loops(counts, work) as (block, self.group, panel):
                first = block * per_block
                present = kernel.at_most(tiles - first, per_block)
                is_new = when_block_changes(block * self.groups + self.group)
                with is_new, kernel.outlined(), kernel.loop(present) as tile:
                    self._transform_input(kernel.unravel(first + tile, self.grid), inputs, tile)
                if self.chunks > 1:
                    with kernel.loops([count, present]) as at:
                        products.store(kernel, [*at, kernel.lane(self.width)], kernel.number(0))
                with kernel.loop(self.chunks) as chunk:
                    with kernel.outlined():
                        self._transform_filters(panel, chunk, filters)
                    self._multiply(inputs, filters, products, present, panel, chunk)
                with kernel.outlined(), kernel.loop(present) as tile:
                    place = kernel.unravel(first + tile, self.grid)
                    self._emit_tile(emit, products.select(1, tile), place, panel)

    def _planes(self, count: int, rows: int, columns: int) -> Value:
        """Allocates a matrix for each of `count` points."""
        plane = rows * columns + _STAGGER
        buffer = self.kernel.scratch(torch.float32, count * plane)
        shape = count, rows, columns
        return Value(
            shape, buffer.dtype, lambda at: at[0] * plane + at[1] * columns + at[2], buffer
        )

    def _transform_input(self, place: Index, inputs: Value, tile: Size) -> None:
        kernel, side, chunk_size = self.kernel, self.side, self.chunk
        item, top, left = place[0], place[1] * self.size, place[2] * self.size
        between = Value.in_buffer(
            kernel.scratch(torch.float32, side**2 * chunk_size), [side, side, chunk_size]
        )
        with kernel.loop(self.chunks) as chunk:
            start = chunk * chunk_size
            with kernel.loop(side) as column:
                for at, _ in kernel.chunk_vectors(start, self.channels, chunk_size):
                    pixels = [[item, start + at, top + n, left + column] for n in range(side)]
                    given = list(map(self._pixel, pixels))
                    for row, each in enumerate(transforms.of_inputs(self.points, given)):
                        between.store(kernel, [row, column, at], each)
            with kernel.loop(side) as row:
                for at, _ in kernel.chunk_vectors(start, self.channels, chunk_size):
                    given = [between.load(kernel, [row, n, at]) for n in range(side)]
                    for n, each in enumerate(transforms.of_inputs(self.points, given)):
                        inputs.store(kernel, [(chunk * side + row) * side + n, tile, at], each)

    def _transform_filters(self, panel: Size, chunk: Size, filters: Value) -> None:
        kernel, lanes, start = self.kernel, self.tiling.lanes, chunk * self.chunk
        transform = functools.partial(transforms.of_filter, self.points)
        places = self.filters.locate(kernel, panel, self.tiling)
        with kernel.loop(kernel.chunk_length(start, self.channels, self.chunk)) as channel:
            for vector, place in enumerate(places):
                taps = [
                    [self._tap(place, [y, x, start + channel]) for y in range(3)] for x in range(3)
                ]
                at = [channel, vector * lanes + kernel.lane(lanes)]
                rows = map(transform, zip(*map(transform, taps), strict=True))
                for point, each in enumerate(itertools.chain.from_iterable(rows)):
                    filters.store(kernel, [point, *at], each)

    def _pixel(self, index: Index) -> Expr:
        item, channel, *place = index
        return self.image.load(self.kernel, [item, self.group * self.channels + channel, *place])

    def _tap(self, place: tuple[Size, Size], tap: Index) -> Expr:
        """Returns a vector of weights. `tap` is (row, column, input channel)."""
        column = place[1] + self.kernel.lane(self.tiling.lanes)
        return self.read_filter(self.kernel, [self.group, place[0], *tap, column])

    def _multiply(
        self, inputs: Value, filters: Value, products: Value, count: Size, panel: Size, chunk: Size
    ) -> None:
        kernel, tiles = self.kernel, RowTiles(count, self.tiling.rows)
        depth = kernel.chunk_length(chunk * self.chunk, self.channels, self.chunk)
        microkernel = Microkernel(self.tiling, [(depth, 1)], self.width)
        with kernel.loop(self.side**2) as point:
            if self.tiling.prefetch:
                self._prefetch_filters(panel * self.chunks + chunk + 1, point)
            with kernel.loop(tiles.count) as tile:
                first = tiles.start(kernel, tile)
                for numbers in tiles.each_height(kernel, tiles.start(kernel, tile + 1) - first):
                    plane, start = chunk * self.side**2 + point, Pointer.to(filters, [point])
                    microkernel.write(
                        kernel,
                        [Pointer.to(inputs, [plane, first + n]) for n in numbers],
                        [start + n for n in range(0, self.width, self.tiling.lanes)],
                        [Pointer.to(products, [point, first + n]) for n in numbers],
                        accumulate=self.chunks > 1,
                        prefetch=functools.partial(
                            self._prefetch_rows, Pointer.to(inputs, [plane + 1, first])
                        ),
                    )

    def _prefetch_rows(self, start: Pointer, term: Size, run: int) -> None:
        """Fetches the next point's rows, a few cache lines for each run of terms."""
        for ahead in range(0, run * self.tiling.rows, CACHE_LINE // 4):
            self.kernel.prefetch(start.buffer, start.offset + term * self.tiling.rows + ahead)

    def _prefetch_filters(self, step: Size, point: Size) -> None:
        """Fetches one point's share of the weights that the kernel transforms at that step."""
        kernel, panels = self.kernel, self.filters.panels
        panel, chunk = kernel.unravel(step, [panels.shape[1] + 1, self.chunks])
        rows = ceil_div(panels.shape[-2] * self.chunk, self.channels)  # int8 has fewer.
        shares = self.side**2 // 9
        tap, share = kernel.unravel(point, [9, shares])
        places = self.filters.locate(kernel, panel, self.tiling)
        for each, _ in places[:: self.filters.width // self.tiling.lanes]:
            with kernel.loop(ceil_div(rows, shares)) as row:
                at = chunk * rows + share * ceil_div(rows, shares) + row
                start = Pointer.to(panels, [self.group, each, 0, tap, at])
                kernel.prefetch(start.buffer, start.offset)

    def _emit_tile(self, emit: Emit, products: Value, place: Index, panel: Size) -> None:
        kernel, size, side, width = self.kernel, self.size, self.side, self.width
        lanes, lane = self.tiling.lanes, kernel.lane(self.tiling.lanes)
        item, top, left = place[0], place[1] * size, place[2] * size
        between = scratch(kernel, torch.float32, size * side * lanes)
        results = scratch(kernel, torch.float32, size * size * width)
        total = Variable(kernel, torch.float32, lanes, 0)
        for at, _ in kernel.vectors(width, lanes):
            with kernel.loop(side) as column:
                given = [products.load(kernel, [n * side + column, at]) for n in range(side)]
                for row, each in enumerate(transforms.to_outputs(self.points, given)):
                    between.store(kernel, (row * side + column) * lanes + lane, each)
            with kernel.loop(size) as row:
                given = [between.load(kernel, (row * side + n) * lanes + lane) for n in range(side)]
                outputs = transforms.to_outputs(self.points, given)
                for column, each in enumerate(outputs):
                    results.store(kernel, (row * size + column) * width + at, each)
                total.set(total.get() + functools.reduce(Expr.__add__, map(abs, outputs)))
        rows, columns = (
            kernel.at_most(n - x, size)
            for n, x in zip(self.out_shape[2:], (top, left), strict=True)
        )
        mean = total.get().reduce_lanes(Expr.__add__) * (1 / (size * size * width))
        with kernel.when(~(mean <= _MOST_CONTRAST)):
            least = Variable(kernel, torch.float32, 1, math.inf)
            with kernel.loops([rows, columns]) as (row, column):
                pixel = results + (row * size + column) * width
                vectors = (abs(pixel.load(kernel, at + lane)) for at in range(0, width, lanes))
                own = functools.reduce(Expr.__add__, vectors).reduce_lanes(Expr.__add__)
                least.set(least.get().minimum(own / width))
            is_sound = (mean / _MOST_CONTRAST <= least.get()) & (mean < math.inf)
            with kernel.when(~is_sound), kernel.loops([rows, columns]) as (row, column):
                corner = [item, top + row, left + column]
                self._direct(results + (row * size + column) * width, corner, panel)

        start, lanes = panel * width, self.tiling.epilogue_lanes
        first_channel = self.group * self.filters.columns + start
        with kernel.loops([rows, columns]) as (row, column):
            for at, _ in kernel.chunk_vectors(start, self.filters.columns, width, lanes):
                each = results.load(kernel, (row * size + column) * width + at)
                emit([item, first_channel + at, top + row, left + column], each)

    def _direct(self, results: Pointer, corner: Index, panel: Size) -> None:
        """Convolves the window at `corner` term by term."""
        kernel, lanes, (item, top, left) = self.kernel, self.tiling.lanes, corner
        for vector, place in enumerate(self.filters.locate(kernel, panel, self.tiling)):
            total = Variable(kernel, torch.float32, lanes, 0)
            with kernel.loops([3, 3, self.channels]) as (row, column, channel):
                pixel = self._pixel([item, channel, top + row, left + column])
                total.set(self._tap(place, [row, column, channel]).mul_add(pixel, total.get()))
            results.store(kernel, vector * lanes + kernel.lane(lanes), total.get())
