"""`interpolate`, as ATen's CPU kernels compute it.

torch's decompositions differ from those in four ways. They follow the given scale even where it
leaves a side's length unchanged. They blend as `a + (b - a) * t`, which turns an infinity into NaN.
They divide by zero where a dynamic side shrinks to one pixel. And they round uint8 otherwise.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.lowering.constants import computed_now
from torch_exporter.lowering.strides import layout_of

aten = torch.ops.aten
_Tap = tuple[torch.Tensor, torch.Tensor]  # For each output pixel, an input pixel and its weight.
_Scales = Sequence[float | None]
_CUBIC = -0.75
_SMALL_IMAGE = 128  # Height plus width. Up to it, ATen uses its kernel for channels_last.
_MOST_FRACTION_BITS = 22


def has_fraction(scales: _Scales | None) -> bool:
    """Whether rounding the output's size may make it disagree with the scale."""
    return any(scale is not None and scale % 1 for scale in scales or ())


def if_fractional(node: Node, image: torch.Tensor, *how: Any) -> Any:
    """For a back end whose own kernel is faster than a gather, and right for whole scales."""
    return REWRITES[node.target](node, image, *how) if has_fraction(how[-1]) else NotImplemented


def _number(size: Any, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """As a tensor, a dynamic size can be compared without a guard on it."""
    return torch.scalar_tensor(size, dtype=dtype)


def _step(old: Any, new: Any, scale: float | None, dtype: torch.dtype) -> torch.Tensor:
    """Returns how many input pixels lie between two output pixels."""
    return _number(1 / scale, dtype) if scale else _number(old, dtype) / _number(new, dtype)


def _gathered(image: torch.Tensor, indices: Sequence[torch.Tensor]) -> torch.Tensor:
    spread = [_along(each, axis, len(indices)) for axis, each in enumerate(indices)]
    pixels: torch.Tensor = aten._unsafe_index(image, [None, None, *spread])
    return pixels


def _along(vector: torch.Tensor, axis: int, sides: int) -> torch.Tensor:
    return vector[(..., *[None] * (sides - 1 - axis))]


def _nearest(
    node: Node, image: torch.Tensor, sizes: Sequence[Any], scales: _Scales, *, offset: float
) -> torch.Tensor:
    is_channels_last = layout_of(node.all_input_nodes[0].meta["val"]) != torch.contiguous_format
    _, channels, *sides = image.shape

    def indices(old: Any, new: Any, scale: float | None) -> torch.Tensor:
        step = _step(old, new, scale, torch.float32)
        if not offset and len(sizes) > 1 and has_fraction([scale]):
            # Only the kernel for channels_last ignores the scale of an equal or doubled side.
            is_wide = (_number(channels) > 3) & is_channels_last
            is_small = (_number(sum(sizes)) <= _SMALL_IMAGE) & (len(sizes) == 2)
            is_whole = (_number(new) == _number(old)) | (_number(new) == _number(2 * old))
            by_sizes = _step(old, new, None, torch.float32)
            step = torch.where((is_wide | is_small) & is_whole, by_sizes, step)
        return ((torch.arange(new).float() + offset) * step).long().clamp(max=old - 1)

    with computed_now(channels, *sides, *sizes):
        chosen = list(map(indices, sides, sizes, scales))
    return _gathered(image, chosen)


def _positions(
    old: Any, new: Any, scale: float | None, align_corners: bool, dtype: torch.dtype
) -> torch.Tensor:
    """Returns where each output pixel lies among the input's."""
    pixels = torch.arange(new).to(dtype)
    if align_corners:
        return pixels * (_number(old - 1, dtype) / _number(new - 1, dtype).clamp(min=1))
    return (pixels + 0.5) * _step(old, new, scale, dtype) - 0.5


def _linear_taps(positions: torch.Tensor, old: Any) -> list[_Tap]:
    positions = positions.clamp(min=0)
    before = positions.long().clamp(max=old - 1)
    fraction = (positions - before).clamp(0, 1)
    return [(before, 1 - fraction), ((before + 1).clamp(max=old - 1), fraction)]


def _cubic_taps(positions: torch.Tensor, old: Any) -> list[_Tap]:
    before = positions.floor().long().clamp(max=old - 1)
    t = (positions - before).clamp(0, 1)
    near = [((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1 for x in (t, 1 - t)]
    far = [((_CUBIC * x - 5 * _CUBIC) * x + 8 * _CUBIC) * x - 4 * _CUBIC for x in (t + 1, 2 - t)]
    weights = enumerate([far[0], *near, far[1]], -1)
    return [((before + step).clamp(min=0).clamp(max=old - 1), each) for step, each in weights]


def _blended(
    node: Node,
    image: torch.Tensor,
    sizes: Sequence[Any],
    scales: _Scales,
    align_corners: bool,
    *,
    taps_of: Callable[[torch.Tensor, Any], list[_Tap]],
) -> torch.Tensor:
    is_bytes = image.dtype is torch.uint8
    dtype = torch.float64 if is_bytes else torch.promote_types(image.dtype, torch.float32)

    def side(old: Any, new: Any, scale: float | None) -> list[_Tap]:
        with computed_now(old, new):
            positions = _positions(old, new, scale, align_corners, dtype)
            is_same, pixels = _number(old) == _number(new), torch.arange(new)
            if has_fraction([scale]) and (is_bytes or taps_of is _linear_taps):
                positions = torch.where(is_same, pixels.to(dtype), positions)
            taps = taps_of(positions, old)
            if taps_of is _linear_taps:  # An unchanged side reads no neighbour, which may be NaN.
                taps[1] = torch.where(is_same, pixels, taps[1][0]), taps[1][1]
            return _in_fixed_point(taps) if is_bytes else taps

    taps = list(map(side, image.shape[2:], sizes, scales))
    if is_bytes:
        for axis in (1, 0):  # The result of each side is rounded.
            terms = (
                image.index_select(axis + 2, at) * _along(by, axis, 2) for at, by in taps[axis]
            )
            image = (functools.reduce(torch.add, terms) + 0.5).floor().clamp(0, 255)
        return image.to(torch.uint8)

    def blend(chosen: list[torch.Tensor]) -> torch.Tensor:
        if (axis := len(chosen)) == len(sizes):
            return _gathered(image, chosen).to(dtype)
        terms = (blend([*chosen, at]) * _along(by, axis, len(sizes)) for at, by in taps[axis])
        return functools.reduce(torch.add, terms)

    return blend([]).to(image.dtype)


def _in_fixed_point(taps: list[_Tap]) -> list[_Tap]:
    """Rounds the weights to as many fraction bits as let each fit into int16."""
    indices, weights = (list(each) for each in zip(*taps, strict=True))
    largest = weights[0].amax()
    # At an edge several taps read one pixel, and their weights are added before they are rounded.
    for first, second in itertools.pairwise(range(len(taps))):
        moved = torch.where(indices[first] == indices[second], weights[first], 0)
        weights[first], weights[second] = weights[first] - moved, weights[second] + moved
        largest = largest.maximum(weights[second].amax())
    candidates = 2.0 ** torch.arange(1, _MOST_FRACTION_BITS + 1, dtype=torch.float64)
    one = torch.where(largest * candidates + 0.5 < 2**15, candidates, 1).amax()
    rounded = [(each * one + 0.5 * each.sign()).trunc() / one for each in weights]
    return list(zip(indices, rounded, strict=True))


def _both_overloads(name: str, resize: Callable[..., torch.Tensor]) -> dict[Any, Any]:
    """`resize` takes the output's sizes, a scale or None for each side, and any `align_corners`."""
    options = 0 if "nearest" in name else 1

    def from_lists(node: Node, image: torch.Tensor, sizes: Any, *rest: Any) -> torch.Tensor:
        scales = rest[-1] or [None] * len(sizes)
        sides = zip(image.shape[2:], scales, strict=True)
        sizes = sizes or [n * int(x) if x % 1 == 0 else torch.sym_int(n * x) for n, x in sides]
        return resize(node, image, sizes, scales, *rest[:options])

    def from_numbers(node: Node, image: torch.Tensor, sizes: Any, *rest: Any) -> torch.Tensor:
        scales = [*rest[options:], *[None] * len(sizes)][: len(sizes)]
        return resize(node, image, sizes, scales, *rest[:options])

    return {getattr(aten, name).vec: from_lists, getattr(aten, name).default: from_numbers}


_linear = functools.partial(_blended, taps_of=_linear_taps)
_OPERATORS = {
    **{f"upsample_nearest{n}d": functools.partial(_nearest, offset=0) for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": functools.partial(_nearest, offset=0.5) for n in (1, 2, 3)},
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": functools.partial(_blended, taps_of=_cubic_taps),
}
REWRITES: dict[Any, Callable[..., torch.Tensor]] = {
    operator: rewrite
    for name, resize in _OPERATORS.items()
    for operator, rewrite in _both_overloads(name, resize).items()
}
