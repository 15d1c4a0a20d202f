"""Convolutions: depthwise, transposed, and the dense ones that the target implements."""

import dataclasses
from collections.abc import Sequence

import torch

from torch_kernels import packing
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Expr, Index, Kernel, Method, Result, Size, Value
from torch_kernels.ir.sizes import prod
from torch_kernels.ir.target import Convolution
from torch_kernels.ir.values import channels_last
from torch_kernels.ir.window import Window
from torch_kernels.ops import pooling
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, lowers
from torch_kernels.ops.views import flip, reshape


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
    unrounded = Result(out.shape, compute_dtype(out.dtype))
    if transposed:
        x, filters, window = _as_forward_convolution(method, x, filters, window, groups)
    if prod(out.shape) == 0 or x.numel == 0:
        result = full(method, unrounded, 0)
    elif groups > 1 and groups == x.shape[1] == out.shape[1]:
        result = _depthwise(method, unrounded, x, filters, window)
    else:
        result = method.target.convolution(
            method, Convolution(unrounded, x, filters, window, groups)
        )
    if not bias:
        return method.cast(result, out.dtype)
    shifts = reshape(method, bias, [out.shape[1], *[1] * len(window.taps)])
    return method.map(Expr.__add__, [result, shifts], out.dtype)


def _depthwise(method: Method, out: Result, x: Value, filters: Value, window: Window) -> Value:
    x = method.contiguous(x, channels_last(x.rank))
    filters = method.contiguous(filters, [*range(1, x.rank), 0])

    def add_tap(kernel: Kernel, total: Expr, each: Expr, at: Index, tap: Index) -> Expr:
        return each.mul_add(filters.load(kernel, [at[1], 0, *tap]), total)

    return pooling.reduce_windows(method, out, x, window, add_tap, 0)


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
