"""Rewrites of captured operators, mostly to use XNNPACK without losing NaN or infinity."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.backends.executorch import data_dependent
from torch_exporter.blockers import Blocked
from torch_exporter.lowering import edge_cases, pooling, resizing
from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.provenance import origin_of
from torch_exporter.lowering.rewriting import WITHOUT_ATEN, Rewrite

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d.default, aten.conv1d.padding, aten.conv2d.default, aten.conv2d.padding)
_DEPTHWISE_TAPS = (3, 4, 9, 25)  # The sizes of XNNPACK's depthwise kernels.


def _fast_if_finite(
    fast: torch.Tensor, fallback: Callable[..., torch.Tensor], tensors: Sequence[torch.Tensor]
) -> Any:
    """Returns `fast` if the first tensor is finite, and `fallback(*tensors)` otherwise.

    Nothing inside a branch is delegated to XNNPACK, so the fallback runs on portable kernels.
    """
    (result,) = torch.ops.higher_order.cond(
        tensors[0].mean([-1, -2], keepdim=True).sum().abs() < math.inf,
        lambda fast, *_: (fast.clone(),),
        lambda _, *operands: (fallback(*operands).contiguous(),),
        (fast, *tensors),
    )
    return result


def _bilinear(node: Node, image: torch.Tensor, *options: Any) -> Any:
    """Rewrites only integer images, and leaves floats to ExecuTorch's own kernel."""
    if image.is_floating_point():
        return NotImplemented
    return resizing.REWRITES[node.target](node, image, *options)


def _bilinear_keeping_infinities(node: Node, image: torch.Tensor, *options: Any) -> Any:
    """Falls back on non-finite images, since XNNPACK interpolates an infinity into NaN."""
    sizes, _, scales = options
    is_fixed = all(isinstance(each, int) for each in sizes or image.shape[2:])
    if image.dtype is not torch.float32 or resizing.has_fractional_scale(scales) or not is_fixed:
        return _bilinear(node, image, *options)  # XNNPACK is not given these.
    fast, fallback = aten.upsample_bilinear2d.vec(image, *options), resizing.REWRITES[node.target]
    return _fast_if_finite(fast, lambda x: fallback(node, x, *options), [image])


def _grid_sample(node: Any, image: torch.Tensor, grid: torch.Tensor, *options: Any) -> Any:
    """Falls back on non-finite images, since the kernel multiplies edge pixels by zero."""
    _, padding, _ = options
    if image.dim() != 4 or not padding:
        return NotImplemented
    fast, fallback = node.target(image, grid, *options), edge_cases.grid_sample
    return _fast_if_finite(fast, lambda *tensors: fallback(node, *tensors, *options), [image, grid])


def _convolution(node: Any, image: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    """Falls back on non-finite images if a depthwise kernel has spare taps, which compute x * 0."""
    _, inputs, *kernel = weight.shape
    if image.dtype is not torch.float32 or not all(isinstance(x, int) for x in weight.shape):
        return NotImplemented
    if inputs > 1 or weight.shape[0] != image.shape[-len(kernel) - 1]:
        return NotImplemented
    if math.prod(kernel) in _DEPTHWISE_TAPS or math.prod(kernel) > max(_DEPTHWISE_TAPS):
        return NotImplemented
    bias, *rest = options or (None,)
    tensors = [each for each in (image, weight, bias) if each is not None]

    def convolve(image: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
        return node.target(image, weight, bias, *rest)

    return _fast_if_finite(convolve(*tensors), convolve, tensors)


def _pairs(*arguments: Sequence[int]) -> list[list[int]]:
    return [(list(each) * 2)[:2] for each in arguments]


def _can_sum_windows(image: torch.Tensor, kernel: Sequence[int]) -> bool:
    is_fixed = all(isinstance(each, int) for each in (image.shape[-3], *kernel))
    return image.dim() == 4 and is_fixed and math.prod(kernel) in _DEPTHWISE_TAPS


def _window_sums(image: torch.Tensor, factor: float, kernel: Sequence[int], *options: Any) -> Any:
    """Sums each window with a depthwise convolution, which unlike XNNPACK's pooling keeps NaN."""
    channels = image.shape[1]
    with constant_folding():  # XNNPACK takes only a weight that is a constant of the program.
        weight = torch.full((channels, 1, *kernel), float(factor))
    return aten.conv2d(image, weight, None, *options, channels)


def _average_pool(
    node: Node,
    image: torch.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Any:
    kernel, stride, padding, dilation = _pairs(kernel, stride or kernel, padding, [1])
    if image.dtype is not torch.float32 or ceil_mode or not _can_sum_windows(image, kernel):
        return NotImplemented
    factor = 1 / (divisor or math.prod(kernel))
    means = _window_sums(image, factor, kernel, stride, padding, dilation)
    if count_include_pad or divisor or not any(padding):
        return means
    with constant_folding(*image.shape[2:]):
        coverage = aten.avg_pool2d(torch.ones(1, 1, *image.shape[2:]), kernel, stride, padding)
    return means / coverage


def _max_pool_keeping_nan(
    node: Node,
    image: torch.Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Any:
    """Restores NaN by adding window sums of an image that is NaN where the input is, else 0."""
    window = _pairs(kernel, stride or kernel, padding, dilation)

    def portable(image: torch.Tensor) -> Any:
        return aten.max_pool2d_with_indices(image, *window, ceil_mode)[0]

    if image.dtype is not torch.float32 or image.dim() != 4:
        return portable(image)
    pooled = aten.max_pool2d(image, *window, ceil_mode)
    if not _can_sum_windows(image, window[0]):
        return _fast_if_finite(pooled, portable, [image])
    zeros = image.clamp(0.0, 0.0)
    if not ceil_mode:
        return pooled + _window_sums(zeros, 1, *window)
    # The last window may reach past the padding.
    zeros = aten.constant_pad_nd(zeros, [0, window[1][1] - 1, 0, window[1][0] - 1])
    return pooled + _window_sums(zeros, 1, *window)[..., : pooled.shape[2], : pooled.shape[3]]


def _reject(node: Node, *args: Any, **kwargs: Any) -> Any:
    raise Blocked("ExecuTorch miscomputes this operator", [origin_of(node).blocker()])


PORTABLE: Mapping[Any, Rewrite] = {
    **WITHOUT_ATEN,
    **pooling.ADAPTIVE,
    **data_dependent.REWRITES,
    **dict.fromkeys([aten.grid_sampler.default, aten.grid_sampler_2d.default], _grid_sample),
    aten._scaled_dot_product_flash_attention_for_cpu.default: _reject,
    aten.max_pool2d_with_indices_backward.default: _reject,
    aten.upsample_bilinear2d.vec: _bilinear,
    aten.upsample_nearest2d.vec: resizing.rewrite_if_fractional,
}
CALIBRATED: Mapping[Any, Rewrite] = {**PORTABLE, aten.avg_pool2d.default: _average_pool}
# A calibrated int8 tensor holds no NaN or infinity, so CALIBRATED needs none of these.
WITH_XNNPACK: Mapping[Any, Rewrite] = {
    **CALIBRATED,
    **dict.fromkeys(_CONVOLUTIONS, _convolution),
    aten.max_pool2d.default: _max_pool_keeping_nan,
    aten.upsample_bilinear2d.vec: _bilinear_keeping_infinities,
}
