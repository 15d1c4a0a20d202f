"""3x3 convolution by Winograd's method: 16 products for 2x2 outputs, or 36 for 4x4."""

from collections.abc import Callable, Sequence

import torch

from torch_exporter.backends.tvm import packing
from torch_exporter.backends.tvm.codegen import int8, loops, tiles
from torch_exporter.backends.tvm.codegen.elements import Element
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, Variable
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, chunks, product
from torch_exporter.backends.tvm.codegen.values import Nest, Value, Yield, channels_last
from torch_exporter.backends.tvm.operators.pooling import Window
from torch_exporter.backends.tvm.operators.registry import Result
from torch_exporter.backends.tvm.operators.views import pad
from torch_exporter.backends.tvm.schedules import Schedule

_FEWEST_CHANNELS = 32  # With fewer, the transforms cost more than the products save.
# The filters grow, and with few tiles to use them on, fetching them takes the time.
_FEWEST_TILES = 40


def tile_sizes(method: Method, x: Value, filters: Value, window: Window, groups: int) -> list[int]:
    """Those that may be used. 0 stands for direct convolution."""
    options = method.scheduler.options
    suits = (
        (list(window.taps), {*window.stride, *window.dilation}, groups) == ([3, 3], {1}, 1)
        and x.dtype is torch.float32
        and filters.step is not None
        # There the transforms cost more than the products that they save.
        and not (options.quantize and method.scheduler.machine.has_vnni)
    )
    return [size for size in (0, 2, 4) if size <= (options.winograd if suits else 0)]


def default_tile(method: Method, sizes: Sequence[int], out: Result, inputs: int) -> int:
    batch, outputs, *places = map(method.ranges.typical, out.shape)
    return max(
        size
        for size in sizes
        if size == 0
        or (
            min(inputs, outputs) >= _FEWEST_CHANNELS
            and batch * product(chunks(each, size) for each in places) >= _FEWEST_TILES
        )
    )


def _transform(matrix: Sequence[Sequence[float]], elements: Sequence[Element]) -> list[Element]:
    results = []
    for row in matrix:
        (first, total), *terms = (pair for pair in zip(row, elements, strict=True) if pair[0])
        total = total * first
        for factor, element in terms:
            total = element.times_plus(factor, total)
        results.append(total)
    return results


def _product_nest(method: Method, inputs: Value, matrices: Value, schedule: Schedule) -> Nest:
    machine = method.scheduler.machine
    # The larger tile would magnify rounding errors a hundredfold, so it stays in float32.
    if schedule["winograd"] == 2:
        if int8.suits(method, matrices, inputs.shape[-1]):
            rounded = int8.rounded(method, inputs, inputs.rank - 1)
            return int8.product_nest(method, rounded, matrices, 2, schedule)
        matrices = method.as_stored(matrices)
    return tiles.product_nest(method, inputs, matrices, 2, tiles.Tiling.of(schedule, machine))


def _any_not_finite(vector: Element) -> Element:
    padded = [lane % vector.lanes for lane in range(1 << (vector.lanes - 1).bit_length())]
    return (vector.take(padded).across_lanes(Element.__add__) * 0).isnan()


def _direct(
    kernel: Kernel, image: Value, filters: Value, corner: Index, output: Size, lanes: int
) -> Element:
    """Returns the convolution's value for the window at `corner`, summed term by term."""
    item, top, left = corner
    total = Variable(kernel, torch.float32, lanes, 0)
    with kernel.loops([3, 3, image.shape[1]]) as (row, column, channel):
        pixel = image.at(kernel, [item, channel, top + row, left + column])
        weight = filters.at(kernel, [0, row, column, channel, output])
        total.set(weight.times_plus(pixel, total.get()))
    return total.get()


def convolve(
    method: Method,
    out: Result,
    x: Value,
    filters: Value,
    window: Window,
    schedule: Schedule,
) -> Value:
    size = schedule["winograd"]
    to_tiles, _, from_tiles = packing.WINOGRAD[size]
    side, (batch, _, height, width) = size + 2, out.shape
    grid = [batch, chunks(height, size), chunks(width, size)]
    padded_shape = [*x.shape[:2], grid[1] * size + 2, grid[2] * size + 2]
    image = pad(method, method.in_order(x, channels_last(4)), padded_shape, [0, 0, *window.padding])

    def tiled(channels: Size) -> Value:
        """(side, side, batch, tile row, tile column, channel)"""
        shape = [side, side, *grid, channels]
        # Rows that lie a power of two apart would compete for the same cache sets.
        plane = product(shape[2:]) + 16
        within = Value.stored(Buffer(torch.float32, 0), shape[2:]).address
        buffer = Buffer(torch.float32, side * side * plane)
        return Value(
            tuple(shape),
            buffer.dtype,
            lambda at: (at[0] * side + at[1]) * plane + within(at[2:]),
            buffer,
        )

    def two_passes(
        kernel: Kernel,
        matrix: Sequence[Sequence[float]],
        read: loops.Term,
        write: Yield,
        lanes: int,
    ) -> None:
        between, lane = kernel.scratch(torch.float32, side * side * lanes), kernel.lane(lanes)
        with kernel.loop(side) as column:
            results = _transform(matrix, [read([row, column]) for row in range(side)])
            for number, each in enumerate(results):
                kernel.store(between, (number * side + column) * lanes + lane, each)
        with kernel.loop(len(matrix)) as row:
            terms = [
                kernel.load(between, (row * side + each) * lanes + lane) for each in range(side)
            ]
            for number, each in enumerate(_transform(matrix, terms)):
                write([row, number], each)

    def each_tile(kernel: Kernel, channels: Size, visit: Callable[[Index, int], None]) -> None:
        shape = [*grid, channels]
        for index, lanes in loops.each_vector(
            kernel, shape, range(4), 8 * side**2, 2 * kernel.lanes
        ):
            visit(index, lanes)

    inputs, kernel = tiled(x.shape[1]), method.kernel()
    assert inputs.buffer

    def transform_input(index: Index, lanes: int) -> None:
        item, down, across, channel = index
        two_passes(
            kernel,
            to_tiles,
            lambda at: image.at(
                kernel, [item, channel, down * size + at[0], across * size + at[1]]
            ),
            lambda at, each: inputs.put(kernel, [*at, *index], each),
            lanes,
        )

    each_tile(kernel, x.shape[1], transform_input)
    method.call(kernel, inputs.buffer, name="winograd_input")

    matrices = method.prepared(packing.winograd_matrices, filters, size)
    products, multiplier = tiled(out.shape[1]), method.kernel()
    assert products.buffer
    multiply = _product_nest(method, inputs, matrices, schedule)
    multiply(multiplier, lambda at, each: products.put(multiplier, at, each))
    method.call(multiplier, products.buffer, name="winograd_product")

    # int8 holds no infinity in any case.
    is_quantized = bool(method.scheduler.options.quantize)
    plain = (
        None
        if is_quantized
        else method.as_stored(method.prepared(packing.filter_matrices, filters, 1))
    )

    def nest(kernel: Kernel, give: Yield) -> None:
        def transform_output(index: Index, lanes: int) -> None:
            item, down, across, channel = index

            tile, lane = kernel.scratch(torch.float32, size * size * lanes), kernel.lane(lanes)
            total = Variable(kernel, torch.float32, lanes, 0)

            def keep(at: Index, each: Element) -> None:
                kernel.store(tile, (at[0] * size + at[1]) * lanes + lane, each)
                total.set(total.get() + each)

            two_passes(
                kernel, from_tiles, lambda at: products.at(kernel, [*at, *index]), keep, lanes
            )
            # The transforms subtract inputs from each other, and so turn an infinity into NaN.
            if plain:
                with kernel.when(_any_not_finite(total.get())), kernel.loops([size, size]) as at:
                    corner = [item, down * size + at[0], across * size + at[1]]
                    keep(at, _direct(kernel, image, plain, corner, channel, lanes))
            with kernel.loop(size) as step:
                for number in range(size):
                    row, column = down * size + step, across * size + number
                    inside = (kernel.number(row) < kernel.number(height)) & (
                        kernel.number(column) < kernel.number(width)
                    )
                    with kernel.when(inside):
                        each = kernel.load(tile, (step * size + number) * lanes + lane)
                        give([item, channel, row, column], each)

        each_tile(kernel, out.shape[1], transform_output)

    return method.nest(out.shape, out.dtype, nest, channels_last(4))
