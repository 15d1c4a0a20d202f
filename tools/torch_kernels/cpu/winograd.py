"""3x3 convolution by Winograd's method: 16 multiplications for 2x2 outputs, or 36 for 4x4."""

import functools
from collections.abc import Iterator, Sequence

import torch

from torch_kernels import packing
from torch_kernels.cpu.int8_matmul import int8_matmul
from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.matmul import Tiling, tiled_matmul
from torch_kernels.ir import Buffer, Emit, Expr, Index, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, offset_in, prod
from torch_kernels.ir.target import Convolution
from torch_kernels.ir.values import LoopNest, channels_last
from torch_kernels.ir.window import pad
from torch_kernels.quant.activations import quantize
from torch_kernels.quant.policy import can_use_int8, in_precision

_FEWEST_CHANNELS = 32  # With fewer, the transforms cost more than they save.
# The transformed filters are larger. With fewer tiles, loading them takes most of the time.
_FEWEST_TILES = 40


def tile_sizes(method: Method, cpu: Cpu, convolution: Convolution) -> list[int]:
    """Returns the tile sizes that may be used. 0 stands for direct convolution."""
    options, window, groups = method.options, convolution.window, convolution.groups
    is_eligible = (
        (list(window.taps), {*window.stride, *window.dilation}, groups) == ([3, 3], {1}, 1)
        and convolution.x.dtype is torch.float32
        and convolution.filters.is_weight
        # With VNNI, the transforms cost more than the multiplications that they save.
        and not (options.quantize and cpu.has_vnni)
    )
    return [size for size in (0, 2, 4) if size <= (options.winograd if is_eligible else 0)]


def default_tile(method: Method, sizes: Sequence[int], convolution: Convolution) -> int:
    batch, outputs, *places = map(method.ranges.typical, convolution.out.shape)
    if min(convolution.filters.shape[1], outputs) < _FEWEST_CHANNELS:
        return 0
    tiles = {size: batch * prod(ceil_div(each, size) for each in places) for size in sizes if size}
    return max((size for size, count in tiles.items() if count >= _FEWEST_TILES), default=0)


def _transform(matrix: Sequence[Sequence[float]], elements: Sequence[Expr]) -> list[Expr]:
    results = []
    for row in matrix:
        (first, total), *terms = (pair for pair in zip(row, elements, strict=True) if pair[0])
        total = total * first
        for factor, element in terms:
            total = element.mul_add(factor, total)
        results.append(total)
    return results


def _transform_2d(
    kernel: Kernel, matrix: Sequence[Sequence[float]], tile: Value, lanes: int
) -> Iterator[tuple[Index, Expr]]:
    """Computes `matrix @ tile @ matrix.T`, and yields each element with its index."""
    side = len(matrix[0])
    between, lane = kernel.scratch(torch.float32, side * side * lanes), kernel.lane(lanes)
    with kernel.loop(side) as column:
        results = _transform(matrix, [tile.load(kernel, [row, column]) for row in range(side)])
        for number, each in enumerate(results):
            kernel.store(between, (number * side + column) * lanes + lane, each)
    with kernel.loop(len(matrix)) as row:
        terms = [kernel.load(between, (row * side + each) * lanes + lane) for each in range(side)]
        for number, each in enumerate(_transform(matrix, terms)):
            yield [row, number], each


def _matmul(
    method: Method, cpu: Cpu, inputs: Value, matrices: Value, schedule: Schedule
) -> LoopNest:
    # The larger tile would magnify rounding errors a hundredfold, so it stays in float32.
    if schedule["winograd"] == 2:
        if can_use_int8(method, matrices, inputs.shape[-1]):
            quantized = quantize(method, inputs, inputs.rank - 1)
            return int8_matmul(method, cpu, quantized, matrices, 2, schedule)
        matrices = in_precision(method, matrices)
    return tiled_matmul(method, cpu, inputs, matrices, 2, Tiling.of(schedule, cpu))


def _any_not_finite(vector: Expr) -> Expr:
    padded = [lane % vector.lanes for lane in range(1 << (vector.lanes - 1).bit_length())]
    return (vector.shuffle(padded).reduce_lanes(Expr.__add__) * 0).isnan()


def _direct(
    kernel: Kernel, image: Value, filters: Value, corner: Index, output: Size, lanes: int
) -> Expr:
    """Returns the convolution's value for the window at `corner`, summed term by term."""
    item, top, left = corner
    total = Variable(kernel, torch.float32, lanes, 0)
    with kernel.loops([3, 3, image.shape[1]]) as (row, column, channel):
        pixel = image.load(kernel, [item, channel, top + row, left + column])
        weight = filters.load(kernel, [0, row, column, channel, output])
        total.set(weight.mul_add(pixel, total.get()))
    return total.get()


def convolve(method: Method, cpu: Cpu, convolution: Convolution, schedule: Schedule) -> Value:
    """Transforms the input tiles, multiplies them by the filters, and transforms them back."""
    out, x, filters = convolution.out, convolution.x, convolution.filters
    size = schedule["winograd"]
    to_tiles, _, from_tiles = packing.WINOGRAD[size]
    side, (batch, _, height, width) = size + 2, out.shape
    grid = [batch, ceil_div(height, size), ceil_div(width, size)]
    padded_shape = [*x.shape[:2], grid[1] * size + 2, grid[2] * size + 2]
    before = [0, 0, *convolution.window.padding]
    image = pad(method, method.contiguous(x, channels_last(4)), padded_shape, before)

    def tiled(channels: Size) -> Value:
        """Allocates a tensor of shape (side, side, batch, tile row, tile column, channel)."""
        shape = [side, side, *grid, channels]
        # Rows that lie a power of two apart would compete for the same cache sets.
        plane = prod(shape[2:]) + 16

        def address(at: Index) -> Size:
            return (at[0] * side + at[1]) * plane + offset_in(shape[2:], at[2:])

        buffer = Buffer(torch.float32, side * side * plane)
        return Value(tuple(shape), buffer.dtype, address, buffer)

    def each_tile(kernel: Kernel, channels: Size) -> Iterator[tuple[Index, int]]:
        return kernel.each_vector([*grid, channels], range(4), 8 * side**2, 2 * kernel.lanes)

    inputs, kernel = tiled(x.shape[1]), method.kernel()
    for (item, down, across, channel), lanes in each_tile(kernel, x.shape[1]):
        plane = image.select(0, item).select(0, channel)
        tile = plane.slice(0, down * size, side).slice(1, across * size, side)
        for at, each in _transform_2d(kernel, to_tiles, tile, lanes):
            inputs.store(kernel, [*at, item, down, across, channel], each)
    method.call(kernel, inputs, name="winograd_input")

    matrices = method.precompute(packing.winograd_matrices, filters, size)
    products, kernel = tiled(out.shape[1]), method.kernel()
    multiply = _matmul(method, cpu, inputs, matrices, schedule)
    multiply(kernel, functools.partial(products.store, kernel))
    method.call(kernel, products, name="winograd_matmul")

    # The fallback below reads these. int8 cannot hold an infinity, and so does not need it.
    direct_filters = None
    if not method.options.quantize:
        direct_filters = in_precision(method, convolution.filter_matrices(method))

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        def transform_output(index: Index, lanes: int) -> None:
            item, down, across, channel = index
            tile, lane = kernel.scratch(torch.float32, size * size * lanes), kernel.lane(lanes)
            total = Variable(kernel, torch.float32, lanes, 0)

            def keep(at: Index, each: Expr) -> None:
                kernel.store(tile, (at[0] * size + at[1]) * lanes + lane, each)
                total.set(total.get() + each)

            source = products.view([side, side], lambda at: [*at, *index])
            for at, each in _transform_2d(kernel, from_tiles, source, lanes):
                keep(at, each)
            # The transforms subtract inputs from each other, and so turn an infinity into NaN.
            if direct_filters:
                with kernel.when(_any_not_finite(total.get())), kernel.loops([size, size]) as at:
                    corner = [item, down * size + at[0], across * size + at[1]]
                    keep(at, _direct(kernel, image, direct_filters, corner, channel, lanes))
            with kernel.loop(size) as step:
                for number in range(size):
                    row, column = down * size + step, across * size + number
                    with kernel.when(kernel.is_below(row, height) & kernel.is_below(column, width)):
                        each = kernel.load(tile, (step * size + number) * lanes + lane)
                        emit([item, channel, row, column], each)

        for tile in each_tile(kernel, out.shape[1]):
            transform_output(*tile)

    return method.loop_nest(out.shape, out.dtype, loop_nest, channels_last(4))
