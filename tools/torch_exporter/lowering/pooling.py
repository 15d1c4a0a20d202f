"""Pooling and antialiased resizing for any side lengths, as gathers of windows on each axis."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.resizing import both_overloads, fixed_point_scale

aten = torch.ops.aten


@dataclasses.dataclass(frozen=True)
class _Windows:
    """The positions that each output reads along one axis, as (output, tap)."""

    positions: Tensor  # A tap outside of its window repeats one that is inside.
    is_inside: Tensor

    @classmethod
    def of(cls, starts: Tensor, ends: Tensor, taps: Any, step: int = 1) -> "_Windows":
        """`starts` are the first positions inside, and `ends` lie past the last."""
        positions = starts[:, None] + torch.arange(taps) * step
        is_inside = positions < ends[:, None]
        return cls(torch.where(is_inside, positions, starts[:, None]), is_inside)

    def gather(self, x: Tensor, axis: int) -> Any:
        """Returns `x` with that axis replaced by the outputs, and the taps on a new last axis."""
        taken = x.index_select(axis, self.positions.flatten())
        return taken.unflatten(axis, self.positions.shape).movedim(axis, -1)

    def sum(self, x: Tensor, axis: int, weights: Tensor | None = None) -> Tensor:
        place = (slice(None), *[None] * (-axis - 1))
        terms = self.gather(x, axis) if weights is None else self.gather(x, axis) * weights[place]
        return torch.where(self.is_inside[place], terms, 0).sum(-1)


def _adaptive_windows(old: Any, new: Any) -> _Windows:
    with constant_folding(old, new):
        steps = torch.arange(new)
        return _Windows.of(steps * old // new, ((steps + 1) * old + new - 1) // new, old // new + 2)


def _sliding_windows(
    old: Any, taps: int, stride: int, padding: int, ceil_mode: bool, gap: int = 1
) -> tuple[_Windows, Tensor]:
    """Returns the windows, and their lengths with the padding."""
    new = (old + 2 * padding - gap * (taps - 1) - 1 + (stride - 1) * ceil_mode) // stride + 1
    new = torch.sym_min(new, (old + padding - 1) // stride + 1) if ceil_mode else new
    starts = torch.arange(new) * stride - padding
    ends = starts + gap * (taps - 1) + 1
    first = torch.where(starts < 0, starts % gap, starts)
    return _Windows.of(first, ends.clamp(max=old), taps, gap), ends.clamp(
        max=old + padding
    ) - starts


def _maxima(x: Tensor, windows: Sequence[_Windows]) -> tuple[Tensor, Tensor]:
    sides = x.shape[-len(windows) :]
    positions = torch.arange(math.prod(sides)).view(sides).expand(x.shape)
    firsts: Any = 0
    is_empty: Any = False
    for axis in range(-1, -len(windows) - 1, -1):
        # With dilation a window may hold only padding. Its result is then the lowest value.
        own, place = windows[axis], (slice(None), 0, *[None] * (-axis - 1))
        firsts = own.positions[place] * math.prod(sides[axis:][1:]) + firsts
        is_empty = ~own.is_inside[place] | is_empty
        own = _Windows(own.positions.clamp(max=sides[axis] - 1), own.is_inside)
        values = own.gather(x, axis)
        best = values.argmax(-1, keepdim=True)
        x, positions = (
            each.gather(-1, best)[..., 0] for each in (values, own.gather(positions, axis))
        )
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    return x.masked_fill(is_empty, lowest).contiguous(), torch.where(
        is_empty, firsts, positions
    ).contiguous()


def adaptive_max(x: Tensor, sizes: Sequence[Any]) -> tuple[Tensor, Tensor]:
    return _maxima(x, list(map(_adaptive_windows, x.shape[-len(sizes) :], sizes)))


def adaptive_average(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    result = x.to(torch.promote_types(x.dtype, torch.float32))
    for axis in range(-len(sizes), 0):
        windows = _adaptive_windows(x.shape[axis], sizes[axis])
        result = windows.sum(result, axis) / windows.is_inside.sum(1)[:, *[None] * (-axis - 1)]
    return result.to(x.dtype).contiguous()


def _per_axis(count: int, *arguments: Any) -> Any:
    return zip(
        *(([x] if isinstance(x, int) else list(x)) * count for x in arguments),
        range(-count, 0),
        strict=False,
    )


def maximum(
    count: int,
    x: Tensor,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    axes = _per_axis(count, taps, stride or taps, padding, dilation)
    windows = (
        _sliding_windows(x.shape[axis], size, step, margin, ceil_mode, gap)[0]
        for size, step, margin, gap, axis in axes
    )
    return _maxima(x, list(windows))


def average(
    count: int,
    x: Tensor,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    total = x
    counts: Any = 1
    for size, step, margin, axis in _per_axis(count, taps, stride or taps, padding):
        windows, padded = _sliding_windows(x.shape[axis], size, step, margin, ceil_mode)
        own = padded if counts_padding else windows.is_inside.sum(1)
        total, counts = windows.sum(total, axis), counts * own[:, *[None] * (-axis - 1)]
    mode = None if x.is_floating_point() else "trunc"
    return total.div(divisor or counts, rounding_mode=mode).to(x.dtype).contiguous()


def _if_sides_are_dynamic(pool: Any, _node: Any, x: Tensor, sizes: Sequence[Any]) -> Any:
    is_fixed = all(isinstance(each, int) for each in (*x.shape[-len(sizes) :], *sizes))
    if is_fixed or (pool is adaptive_average and all(isinstance(n, int) and n == 1 for n in sizes)):
        return NotImplemented
    return pool(x, sizes)


def _cubic(x: Tensor) -> Tensor:
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2) * (
        x < 2
    )


def _antialiased(
    _node: Any,
    image: Tensor,
    sizes: Sequence[Any],
    scales: Sequence[Any],
    align_corners: bool,
    *,
    radius: int,
) -> Tensor:
    """Resizes as PIL does: the filter widens by the factor by which the image shrinks."""
    is_uint8 = image.dtype is torch.uint8
    dtype = torch.float64 if is_uint8 else torch.promote_types(image.dtype, torch.float32)
    result = image.to(dtype)
    for axis in (-1, -2):
        old, new = image.shape[axis], sizes[axis]
        with constant_folding(old, new):
            before, after = (
                torch.scalar_tensor(n - int(align_corners), dtype=dtype) for n in (old, new)
            )
            stride = (
                torch.full_like(before, 1 / scales[axis])
                if scales[axis] and not align_corners
                else before / after
            )
            stride = torch.where(before == after, 1, torch.where(after == 0, 0, stride))
            width, centers = stride.clamp(min=1), (torch.arange(new) + 0.5).to(dtype) * stride
            starts, ends = ((centers + side * radius * width + 0.5).long() for side in (-1, 1))
            # An axis that keeps its length reads no neighbour, which may be NaN.
            starts = torch.where(before == after, torch.arange(new), starts.clamp(min=0))
            ends = torch.where(before == after, starts + 1, ends.clamp(max=old))
            taps = 2 * radius * (old // torch.sym_max(new - int(align_corners), 1) + 1) + 1
            windows = _Windows.of(starts, ends, taps)
            distances = ((windows.positions - centers[:, None] + 0.5) / width).abs()
            weights = (
                _cubic(distances) if radius == 2 else (1 - distances).clamp(min=0)
            ) * windows.is_inside
            weights = weights / weights.sum(1, keepdim=True)
            if is_uint8:
                one = fixed_point_scale(weights.amax())
                weights = (weights * one + 0.5 * weights.sign()).trunc() / one
        result = windows.sum(result, axis, weights)
        result = (result + 0.5).floor().clamp(0, 255) if is_uint8 else result
    return result.to(image.dtype).contiguous()


# Compilers take the sides of an adaptive pooling as constants, or test whether they divide evenly.
ADAPTIVE: dict[Any, Any] = {
    getattr(aten, f"adaptive_{kind}_pool{count}d").default: functools.partial(
        _if_sides_are_dynamic, pool
    )
    for kind, pool in (("avg", adaptive_average), ("max", adaptive_max))
    for count in (1, 2, 3)
}
ANTIALIASED = {
    **both_overloads("_upsample_bilinear2d_aa", functools.partial(_antialiased, radius=1)),
    **both_overloads("_upsample_bicubic2d_aa", functools.partial(_antialiased, radius=2)),
}
