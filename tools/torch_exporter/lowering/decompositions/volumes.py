"""Convolution, pooling and sampling in three dimensions, and adaptive max pooling."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering import pooling
from torch_exporter.lowering.decompositions.registry import aten, decomposes

_NEAREST, _REFLECTION = 1, 2

decomposes(aten._adaptive_avg_pool3d.default)(pooling.adaptive_average)
decomposes(aten.adaptive_max_pool2d.default, aten.adaptive_max_pool3d.default)(pooling.adaptive_max)
decomposes(aten.avg_pool3d.default)(functools.partial(pooling.average, 3))
decomposes(aten.max_pool3d_with_indices.default)(functools.partial(pooling.maximum, 3))


def convolution_3d(
    x: Tensor,
    filters: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
) -> Any:
    """Adds up one 2-d convolution for each tap in depth, with the frames as a batch."""
    if x.dim() != 5:
        return NotImplemented
    (step, *stride), (margin, *padding), (gap, *dilation), (more, *extra) = (
        (list(each) * 3)[:3] for each in (stride, padding, dilation, extra)
    )
    depth, reach = x.shape[2], gap * (filters.shape[2] - 1)
    count = (
        (depth - 1) * step - 2 * margin + reach + more + 1
        if transposed
        else (depth + 2 * margin - reach - 1) // step + 1
    )
    frames = torch.cat([x, torch.zeros_like(x[:, :, :1])], 2).transpose(1, 2)
    places, terms = torch.arange(count), []
    for tap in range(filters.shape[2]):
        at, is_frame = places * step - margin + tap * gap, places >= 0
        if transposed:
            at = places + margin - tap * gap
            at, is_frame = at // step, at % step == 0
        chosen = frames.index_select(1, torch.where(is_frame & (at >= 0) & (at < depth), at, depth))
        options = stride, padding, dilation, transposed, extra, groups
        terms.append(
            aten.convolution(
                chosen.flatten(0, 1), filters[:, :, tap], None if tap else bias, *options
            )
        )
    total = sum(terms[1:], terms[0])
    return total.view(x.shape[0], count, *total.shape[1:]).transpose(1, 2).contiguous()


def _pixel_positions(grid: Tensor, length: Any, padding: int, align_corners: bool) -> Tensor:
    at = (grid + 1) / 2 * (length - 1) if align_corners else ((grid + 1) * length - 1) / 2
    if padding == _REFLECTION:
        low = 0 if align_corners else -0.5
        span = torch.full_like(at, length - int(align_corners)).clamp(min=1e-30)
        folded = (at - low).abs().fmod(2 * span)
        at = torch.where(folded > span, 2 * span - folded, folded) + low
    return torch.where(at.isnan(), at, at.clamp(min=0).clamp(max=length - 1)) if padding else at


@decomposes(aten.grid_sampler_3d.default)
def _grid_sample(x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    def taps(axis: int) -> Sequence[tuple[Tensor, Tensor]]:
        at = _pixel_positions(
            grid[..., 2 - axis].flatten(1), x.shape[2 + axis], padding, align_corners
        )
        if mode == _NEAREST:
            return [(at.round(), torch.ones_like(at))]
        return [(at.floor(), 1 - (at - at.floor())), (at.floor() + 1, at - at.floor())]

    voxels, terms = x.flatten(2), []
    for corner in itertools.product(*map(taps, range(3))):
        flat: Any = 0
        weight: Any = 1
        is_inside: Any = True
        for (at, share), length in zip(corner, x.shape[2:], strict=True):
            is_inside = (at >= 0) & (at < length) & is_inside
            flat, weight = torch.where(is_inside, at, 0).long() + flat * length, share * weight
        values = voxels.gather(2, flat[:, None].expand(-1, x.shape[1], -1))
        terms.append(torch.where(is_inside[:, None], values * weight[:, None], 0))
    return sum(terms[1:], terms[0]).view(*x.shape[:2], *grid.shape[1:4])
