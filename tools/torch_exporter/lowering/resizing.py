"""Rewrites `interpolate` to match ATen's CPU kernels.

torch's decompositions differ from those in four ways. They apply the scale even where an axis keeps
its length. They interpolate as `a + (b - a) * t`, which turns an infinity into NaN. They divide by
zero where a dynamic axis shrinks to one pixel. And they round uint8 differently.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.strides import memory_format_of

aten = torch.ops.aten
_Tap = tuple[torch.Tensor, torch.Tensor]  # For each output pixel, an input pixel and its weight.
_Scales = Sequence[float | None]
_CUBIC_A = -0.75
_SMALL_IMAGE = 128  # Height plus width. Up to it, ATen uses its kernel for channels_last.
_MAX_FRACTION_BITS = 22


def has_fractional_scale(scales: _Scales | None) -> bool:
    """Whether rounding the output's size may make it disagree with the scale."""
    return any(scale is not None and scale % 1 for scale in scales or ())


def rewrite_if_fractional(node: Node, image: torch.Tensor, *args: Any) -> Any:
    """Rewrites only fractional scales, for a back end whose own kernel gets the others right."""
    if not has_fractional_scale(args[-1]):
        return NotImplemented
    return REWRITES[node.target](node, image, *args)


def _scalar(size: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Returns a size as a 0-d tensor, so that comparing it adds no guard."""
    return torch.scalar_tensor(size, dtype=dtype)


def _source_stride(old: Any, new: Any, scale: float | None, dtype: torch.dtype) -> torch.Tensor:
    """Returns how many input pixels lie between two output pixels."""
    return _scalar(1 / scale, dtype) if scale else _scalar(old, dtype) / _scalar(new, dtype)


def _gather(image: torch.Tensor, indices: Sequence[torch.Tensor]) -> torch.Tensor:
    broadcast = [_along_axis(each, axis, len(indices)) for axis, each in enumerate(indices)]
    pixels: torch.Tensor = aten._unsafe_index(image, [None, None, *broadcast])
    return pixels


def _along_axis(vector: torch.Tensor, axis: int, rank: int) -> torch.Tensor:
    return vector[(..., *[None] * (rank - 1 - axis))]


def _nearest(
    node: Node, image: torch.Tensor, sizes: Sequence[Any], scales: _Scales, *, offset: float
) -> torch.Tensor:
    traced = node.all_input_nodes[0].meta["val"]
    is_channels_last = memory_format_of(traced) != torch.contiguous_format
    _, channels, *sides = image.shape

    def indices(old: Any, new: Any, scale: float | None) -> torch.Tensor:
        step = _source_stride(old, new, scale, torch.float32)
        if not offset and len(sizes) > 1 and has_fractional_scale([scale]):
            # Only the kernel for channels_last ignores the scale of an equal or doubled axis.
            is_wide = (_scalar(channels) > 3) & is_channels_last
            is_small = (_scalar(sum(sizes)) <= _SMALL_IMAGE) & (len(sizes) == 2)
            is_1x_or_2x = (_scalar(new) == _scalar(old)) | (_scalar(new) == _scalar(2 * old))
            by_sizes = _source_stride(old, new, None, torch.float32)
            step = torch.where((is_wide | is_small) & is_1x_or_2x, by_sizes, step)
        return ((torch.arange(new).float() + offset) * step).long().clamp(max=old - 1)

    with constant_folding(channels, *sides, *sizes):
        chosen = list(map(indices, sides, sizes, scales))
    return _gather(image, chosen)


def _source_positions(
    old: Any, new: Any, scale: float | None, align_corners: bool, dtype: torch.dtype
) -> torch.Tensor:
    """Returns where each output pixel lies among the input's."""
    pixels = torch.arange(new).to(dtype)
    if align_corners:
        return pixels * (_scalar(old - 1, dtype) / _scalar(new - 1, dtype).clamp(min=1))
    return (pixels + 0.5) * _source_stride(old, new, scale, dtype) - 0.5


def _linear_taps(positions: torch.Tensor, old: Any) -> list[_Tap]:
    positions = positions.clamp(min=0)
    before = positions.long().clamp(max=old - 1)
    fraction = (positions - before).clamp(0, 1)
    return [(before, 1 - fraction), ((before + 1).clamp(max=old - 1), fraction)]


def _cubic_taps(positions: torch.Tensor, old: Any) -> list[_Tap]:
    before = positions.floor().long().clamp(max=old - 1)
    t = (positions - before).clamp(0, 1)
    near = [((_CUBIC_A + 2) * x - (_CUBIC_A + 3)) * x * x + 1 for x in (t, 1 - t)]
    far = [
        ((_CUBIC_A * x - 5 * _CUBIC_A) * x + 8 * _CUBIC_A) * x - 4 * _CUBIC_A
        for x in (t + 1, 2 - t)
    ]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [((before + step).clamp(min=0).clamp(max=old - 1), each) for step, each in weights]


def _interpolate(
    node: Node,
    image: torch.Tensor,
    sizes: Sequence[Any],
    scales: _Scales,
    align_corners: bool,
    *,
    taps_of: Callable[[torch.Tensor, Any], list[_Tap]],
) -> torch.Tensor:
    is_uint8 = image.dtype is torch.uint8
    dtype = torch.float64 if is_uint8 else torch.promote_types(image.dtype, torch.float32)

    def axis_taps(old: Any, new: Any, scale: float | None) -> list[_Tap]:
        with constant_folding(old, new):
            positions = _source_positions(old, new, scale, align_corners, dtype)
            is_same, pixels = _scalar(old) == _scalar(new), torch.arange(new)
            if has_fractional_scale([scale]) and (is_uint8 or taps_of is _linear_taps):
                positions = torch.where(is_same, pixels.to(dtype), positions)
            taps = taps_of(positions, old)
            if taps_of is _linear_taps:  # An unchanged axis reads no neighbour, which may be NaN.
                taps[1] = torch.where(is_same, pixels, taps[1][0]), taps[1][1]
            return _to_fixed_point(taps) if is_uint8 else taps

    taps = list(map(axis_taps, image.shape[2:], sizes, scales))
    if is_uint8:
        for axis in (1, 0):  # ATen rounds the result after each axis.
            terms = (
                image.index_select(axis + 2, at) * _along_axis(by, axis, 2) for at, by in taps[axis]
            )
            image = (functools.reduce(torch.add, terms) + 0.5).floor().clamp(0, 255)
        return image.to(torch.uint8)

    def blend(chosen: list[torch.Tensor]) -> torch.Tensor:
        if (axis := len(chosen)) == len(sizes):
            return _gather(image, chosen).to(dtype)
        terms = (blend([*chosen, at]) * _along_axis(by, axis, len(sizes)) for at, by in taps[axis])
        return functools.reduce(torch.add, terms)

    return blend([]).to(image.dtype)


def _to_fixed_point(taps: list[_Tap]) -> list[_Tap]:
    """Rounds the weights to as many fraction bits as let each fit into int16."""
    indices, weights = (list(each) for each in zip(*taps, strict=True))
    largest = weights[0].amax()
    # At an edge several taps read one pixel, and their weights are added before they are rounded.
    for first, second in itertools.pairwise(range(len(taps))):
        moved = torch.where(indices[first] == indices[second], weights[first], 0)
        weights[first], weights[second] = weights[first] - moved, weights[second] + moved
        largest = largest.maximum(weights[second].amax())
    one = fixed_point_scale(largest)
    rounded = [(each * one + 0.5 * each.sign()).trunc() / one for each in weights]
    return list(zip(indices, rounded, strict=True))


def fixed_point_scale(largest: torch.Tensor) -> torch.Tensor:
    """Returns the largest power of two by which that weight can be scaled and still fit int16."""
    candidates = 2.0 ** torch.arange(1, _MAX_FRACTION_BITS + 1, dtype=torch.float64)
    return torch.where(largest * candidates + 0.5 < 2**15, candidates, 1).amax()


def both_overloads(name: str, resize: Callable[..., torch.Tensor]) -> dict[Any, Any]:
    """Returns rewrites for both overloads, which call `resize` with sizes and per-axis scales."""
    flags = 0 if "nearest" in name else 1  # Only the others take `align_corners`.

    def from_lists(node: Node, image: torch.Tensor, sizes: Any, *rest: Any) -> torch.Tensor:
        scales = rest[-1] or [None] * len(sizes)
        sides = zip(image.shape[2:], scales, strict=True)
        sizes = sizes or [n * int(x) if x % 1 == 0 else torch.sym_int(n * x) for n, x in sides]
        return resize(node, image, sizes, scales, *rest[:flags])

    def from_scalars(node: Node, image: torch.Tensor, sizes: Any, *rest: Any) -> torch.Tensor:
        scales = [*rest[flags:], *[None] * len(sizes)][: len(sizes)]
        return resize(node, image, sizes, scales, *rest[:flags])

    return {getattr(aten, name).vec: from_lists, getattr(aten, name).default: from_scalars}


_linear = functools.partial(_interpolate, taps_of=_linear_taps)
_OPERATORS = {
    **{f"upsample_nearest{n}d": functools.partial(_nearest, offset=0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(_nearest, offset=0.5) for n in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": functools.partial(_interpolate, taps_of=_cubic_taps),
}
REWRITES: dict[Any, Callable[..., torch.Tensor]] = {
    operator: rewrite
    for name, resize in _OPERATORS.items()
    for operator, rewrite in both_overloads(name, resize).items()
}
