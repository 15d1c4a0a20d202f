"""Convolutions: depthwise, transposed, and the dense ones that the target implements."""

import dataclasses
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from torch_kernels import packing
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Expr, Index, Kernel, Method, Result, Size, Value
from torch_kernels.ir.sizes import ceil_div, prod
from torch_kernels.ir.target import Convolution
from torch_kernels.ir.values import channels_last
from torch_kernels.ir.window import Window, WindowReduction
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, lowers
from torch_kernels.ops.views import flip, reshape


@lowers(aten.convolution.default, stores_input=True)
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
    unrounded = Result(out.shape, compute_dtype(out.dtype))
    is_depthwise = groups > 1 and groups == x.shape[1] == out.shape[1]
    if transposed:
        method.readable(x)
    if prod(out.shape) == 0 or x.numel == 0:
        result = full(method, unrounded, 0)
    elif transposed and not is_depthwise and _has_phases(filters, window):
        result = _by_phases(method, Convolution(unrounded, x, filters, window, groups))
    else:
        if transposed:
            x, filters, window = _as_forward_convolution(method, x, filters, window, groups)
        convolve = _depthwise if is_depthwise else method.target.convolution
        result = convolve(method, Convolution(unrounded, x, filters, window, groups))
    if not bias:
        return method.cast(result, out.dtype)
    shifts = reshape(method, bias, [out.shape[1], *[1] * len(window.taps)])
    return method.map(Expr.__add__, [result, shifts], out.dtype)


def _depthwise(method: Method, convolution: Convolution) -> Value:
    x = method.target.depthwise_input(method, convolution.x)
    filters = method.contiguous(convolution.filters, [*range(1, x.rank), 0])

    def add_tap(kernel: Kernel, total: Expr, each: Expr, at: Index, tap: Index) -> Expr:
        return each.mul_add(filters.load(kernel, [at[1], 0, *tap]), total)

    reduction = WindowReduction(convolution.out, x, convolution.window, add_tap, 0)
    return method.target.reduce_windows(method, reduction)


def _has_phases(filters: Value, window: Window) -> bool:
    is_plain = filters.is_weight and {*window.dilation} == {1} and max(window.stride) > 1
    return is_plain and all(map(operator.ge, window.taps, window.stride))


def _by_phases(method: Method, transposed: Convolution) -> Value:
    """Computes a strided transposed convolution without multiplying the zeros between pixels.

    An output's phase is its position modulo the stride, and each phase has taps of its own. Phases
    with equally many taps become the channels of one forward convolution (a sub-pixel convolution).
    """
    out, window, groups = transposed.out, transposed.window, transposed.groups
    batch, channels, *sides = out.shape
    axes = list(zip(sides, window.padding, window.stride, window.taps, strict=True))
    places = [ceil_div(side + margin, stride) for side, margin, stride, _ in axes]
    uncropped = [batch, channels, *map(operator.mul, places, window.stride)]
    result = Value.allocate(out.dtype, uncropped, channels_last(len(uncropped)))
    kernel, count = method.kernel(), len(axes)
    runs = [((0, taps % stride), (taps % stride, stride)) for _, _, stride, taps in axes]
    for phases in itertools.product(*([x for x in each if x[0] < x[1]] for each in runs)):
        filters = method.precompute(
            packing.phase_filters, transposed.filters, groups, window.stride, phases
        )
        taps = filters.shape[2:]
        forward = Window.of(count, taps, 1, [each - 1 for each in taps])
        part = Result((batch, filters.shape[0], *places), out.dtype)
        convolved = method.target.convolution(
            method, Convolution(part, transposed.x, filters, forward, groups, is_phase=True)
        )
        shape = [
            batch,
            groups,
            *(end - first for first, end in phases),
            channels // groups,
            *places,
        ]

        def to_result(at: Index, phases: Any = phases) -> Index:
            steps = zip(at[-count:], window.stride, phases, at[2:], strict=False)
            pixel = [place * stride + first + phase for place, stride, (first, _), phase in steps]
            return [at[0], at[1] * (channels // groups) + at[2 + count], *pixel]

        source = reshape(method, method.materialize(convolved), shape)
        method.write(kernel, source, result.view(shape, to_result))
    method.call(kernel, result, name="interleave")
    for axis, (side, margin, _, _) in enumerate(axes, 2):
        result = result.slice(axis, margin, side)
    return result


def _as_forward_convolution(
    method: Method, x: Value, filters: Value, window: Window, groups: int
) -> tuple[Value, Value, Window]:
    """Rewrites a transposed convolution as a forward one, on a dilated input."""
    if filters.is_weight:
        mirrored = method.precompute(packing.mirrored_filters, filters, groups)
    else:
        inputs, outputs, *taps = filters.shape
        flipped = flip(method, None, filters, range(2, x.rank))
        grouped = reshape(method, flipped, [groups, inputs // groups, outputs, *taps])
        swapped = grouped.permute([0, 2, 1, *range(3, x.rank + 1)])
        mirrored = reshape(method, swapped, [groups * outputs, inputs // groups, *taps])

    def dilated_element(kernel: Kernel, index: Index) -> Expr:
        places, is_present = [], kernel.number(True, torch.bool)
        for at, stride in zip(index[2:], window.stride, strict=True):
            places.append(kernel.as_index(kernel.number(at) / stride))
            is_present &= (kernel.number(at) % stride).equals(0)
        return is_present.select(x.load(kernel, [*index[:2], *places]), 0)

    sides = [(n - 1) * stride + 1 for n, stride in zip(x.shape[2:], window.stride, strict=True)]
    dilated = method.compute(
        [*x.shape[:2], *sides], x.dtype, dilated_element, order=channels_last(x.rank)
    )
    reach = window.input_index([0] * len(sides), [each - 1 for each in window.taps])
    padding = [span - margin for span, margin in zip(reach, window.padding, strict=True)]
    return dilated, mirrored, dataclasses.replace(window, stride=[1] * len(sides), padding=padding)
