"""Convolution, as a matrix product whose rows are windows of a channels-last image."""

import dataclasses
from collections.abc import Sequence

import torch

from torch_exporter.backends.tvm import packing
from torch_exporter.backends.tvm.codegen import gpu_tiles, int8, tiles
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, chunks, product
from torch_exporter.backends.tvm.codegen.values import Value, Yield, channels_last
from torch_exporter.backends.tvm.operators import pooling, winograd
from torch_exporter.backends.tvm.operators.creation import filled
from torch_exporter.backends.tvm.operators.pooling import Window
from torch_exporter.backends.tvm.operators.registry import Result, aten, lowers
from torch_exporter.backends.tvm.operators.views import flip, reshape
from torch_exporter.backends.tvm.schedules import Schedule


@lowers(aten.convolution.default)
def _convolution(
    method: Method,
    out: Result,
    x: Value,
    filters: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[Size],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
) -> Value:
    window = Window.of(x.rank - 2, filters.shape[2:], stride, padding, dilation)
    exact = Result(out.shape, computed_as(out.dtype))
    if transposed:
        x, filters, window = _as_plain(method, x, filters, window, groups)
    if product(out.shape) == 0 or x.numel == 0:
        result = filled(method, exact, 0)
    elif groups > 1 and groups == x.shape[1] == out.shape[1]:
        result = _depthwise(method, exact, x, filters, window)
    else:
        result = _dense(method, exact, x, filters, window, groups)
    if not bias:
        return method.cast(result, out.dtype)
    shifts = reshape(method, bias, [out.shape[1], *[1] * len(window.taps)])
    return method.map(Element.__add__, [result, shifts], out.dtype)


def _dense(
    method: Method, out: Result, x: Value, filters: Value, window: Window, groups: int
) -> Value:
    batch, outputs, *places = out.shape
    inputs, columns, axes = filters.shape[1], outputs // groups, len(window.taps)
    schedule = {} if method.on_gpu else _schedule(method, out, x, filters, window, groups)
    if schedule.get("winograd"):
        return winograd.convolve(method, out, x, filters, window, schedule)
    if filters.step is not None:
        matrices = method.as_stored(method.prepared(packing.filter_matrices, filters, groups))
    else:
        shape = [groups, *window.taps, inputs, columns]
        matrices = filters.view(shape, lambda at: [at[0] * columns + at[-1], at[-2], *at[1:-2]])

    def windows_of(image: Value, depth: Size) -> Value:
        """`image` has its channels last, and each group has `depth` of them."""

        def to_image(index: Index) -> Index:
            group, item, *rest, channel = index
            return [item, *window.reach(rest[:axes], rest[axes:]), group * depth + channel]

        return image.view([groups, batch, *places, *window.taps, depth], to_image)

    machine, order = method.scheduler.machine, channels_last(x.rank)
    has_whole_words = groups == 1 or inputs % int8.WORD == 0
    if has_whole_words and int8.suits(method, matrices, product(filters.shape[1:])):
        x = method.in_order(x, order)
        padded = window.padded(method, x, places).permute(order)
        image = int8.rounded(method, x.permute(order), 1, padded)
        left = dataclasses.replace(image, words=windows_of(image.words, chunks(inputs, int8.WORD)))
        multiply = int8.product_nest(method, left, matrices, 1, schedule, lambda at: at[1:2])
    else:
        padded = window.padded(method, method.cast(x, out.dtype), places)
        windows = windows_of(method.in_order(padded, order).permute(order), inputs)
        if method.on_gpu:
            multiply = gpu_tiles.product_nest(method, windows, matrices, 1)
        else:
            tiling = tiles.Tiling.of(schedule, machine)
            multiply = tiles.product_nest(method, windows, matrices, 1, tiling)

    def nest(kernel: Kernel, give: Yield) -> None:
        multiply(kernel, lambda at, each: give([at[1], at[0] * columns + at[-1], *at[2:-1]], each))

    return method.nest(out.shape, out.dtype, nest, order)


def _schedule(
    method: Method, out: Result, x: Value, filters: Value, window: Window, groups: int
) -> Schedule:
    machine, options = method.scheduler.machine, method.scheduler.options
    sizes = winograd.tile_sizes(method, x, filters, window, groups)
    default = tiles.default_schedule(machine, method.ranges.typical(out.shape[1] // groups))
    default["winograd"] = winograd.default_tile(method, sizes, out, filters.shape[1])
    if options.quantize and default["winograd"] < 4:
        default |= int8.SCHEDULE
    if options.precision or options.quantize:
        sizes = [default["winograd"]]  # Each rounds other numbers, which tuning must not choose.
    return method.scheduler.choose({**tiles.choices(machine), "winograd": sizes}, default)


def _depthwise(method: Method, out: Result, x: Value, filters: Value, window: Window) -> Value:
    x = method.in_order(x, channels_last(x.rank))
    filters = method.in_order(filters, [*range(1, x.rank), 0])

    def add_tap(kernel: Kernel, total: Element, each: Element, at: Index, tap: Index) -> Element:
        return each.times_plus(filters.at(kernel, [at[1], 0, *tap]), total)

    return pooling.folded(method, out, x, window, add_tap, 0)


def _as_plain(
    method: Method, x: Value, filters: Value, window: Window, groups: int
) -> tuple[Value, Value, Window]:
    """A transposed convolution is a plain one, with mirrored filters and gaps in its input."""
    if filters.step is not None:
        mirrored = method.prepared(packing.mirrored_filters, filters, groups)
    else:
        inputs, outputs, *taps = filters.shape
        flipped = flip(method, None, filters, range(2, x.rank))
        grouped = reshape(method, flipped, [groups, inputs // groups, outputs, *taps])
        swapped = grouped.permute([0, 2, 1, *range(3, x.rank + 1)])
        mirrored = reshape(method, swapped, [groups * outputs, inputs // groups, *taps])

    def spaced(kernel: Kernel, index: Index) -> Element:
        places, is_present = [], kernel.number(True, torch.bool)
        for at, stride in zip(index[2:], window.stride, strict=True):
            places.append(kernel.position(kernel.number(at) / stride))
            is_present &= (kernel.number(at) % stride).equals(0)
        return is_present.pick(x.at(kernel, [*index[:2], *places]), 0)

    sides = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], window.stride, strict=True)]
    spread = method.formula([*x.shape[:2], *sides], x.dtype, spaced, order=channels_last(x.rank))
    reach = window.reach([0] * len(sides), [each - 1 for each in window.taps])
    padding = [span - cut for span, cut in zip(reach, window.padding, strict=True)]
    return spread, mirrored, dataclasses.replace(window, stride=[1] * len(sides), padding=padding)
