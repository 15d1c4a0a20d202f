"""torchvision's detection operators, written in torch's own to match its CPU kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_exporter.capture.bounds import require_at_most


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    return batched_nms(boxes, scores, torch.zeros_like(scores, dtype=torch.int64), iou_threshold)


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """Keeps the best box that is left, drops those of its class that overlap it, and repeats."""
    order = scores.sort(stable=True, descending=True).indices
    # One more box, which never waits, keeps argmax from being traced on nothing.
    left, top, right, bottom, classes = (
        torch.cat([each.index_select(0, order), each.new_zeros(1)])
        for each in (*boxes.unbind(1), idxs)
    )
    areas, positions = (right - left) * (bottom - top), torch.arange(left.shape[0])
    threshold = torch.scalar_tensor(iou_threshold, dtype=torch.float64)

    def step(waiting: Tensor, kept: Tensor, threshold: Tensor, *columns: Tensor) -> Any:
        best = waiting.int().argmax(0, keepdim=True)
        positions, classes, areas, *sides = columns
        own_class, own_area, *own = (each.index_select(0, best) for each in columns[1:])
        width, height = (
            (torch.minimum(sides[n + 2], own[n + 2]) - torch.maximum(sides[n], own[n])).clamp(min=0)
            for n in (0, 1)
        )
        overlap = width * height / (own_area + areas - width * height)
        is_best, is_covered = (
            positions == best,
            (overlap.double() > threshold) & (classes == own_class),
        )
        return waiting & ~is_best & ~is_covered, kept | is_best

    columns = positions, classes, areas, left, top, right, bottom
    initial = positions < order.shape[0], positions < 0
    _, kept = torch.ops.higher_order.while_loop(
        lambda waiting, *_: waiting.any(), step, initial, (threshold, *columns)
    )
    return order.index_select(0, kept.nonzero()[:, 0])


def _taps(positions: Tensor, length: Any) -> list[tuple[Tensor, Tensor]]:
    """Returns the two pixels and weights that roi_align interpolates each position from."""
    is_inside = (positions >= -1) & (positions <= length)
    positions = torch.where(is_inside, positions, 0).clamp(min=0).clamp(max=length - 1)
    low = positions.floor()
    fraction, high = positions - low, (low + 1).clamp(max=length - 1)
    return [(low.long(), (1 - fraction) * is_inside), (high.long(), fraction * is_inside)]


def roi_align(
    image: Tensor,
    rois: Tensor,
    scale: float,
    height: int,
    width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    corners = rois[:, 1:] * scale - (0.5 if aligned else 0)

    def samples(side: int, bins: int) -> list[tuple[Tensor, Tensor]]:
        """Returns the taps along one side, as (box, bin, sample). The weights also average."""
        start, extent = (
            corners[:, side, None, None],
            (corners[:, side + 2] - corners[:, side])[:, None, None],
        )
        size, length = (extent if aligned else extent.clamp(min=1)) / bins, image.shape[3 - side]
        most: Any = sampling_ratio
        counts = torch.full_like(size, most) if most > 0 else size.ceil()
        start, divisor = start + torch.arange(bins)[:, None] * size, counts.clamp(min=1)
        if most > 0:
            steps = torch.arange(most)
        else:
            # The count follows each box's size. Samples are over half a pixel apart, and those
            # outside the image are 0, so a run of `limit` of them is enough for any box.
            limit = 2 * length + 6
            largest = torch.cat([counts.flatten(), counts.new_ones(1)]).amax()
            most = largest.clamp(max=limit).long().item()
            torch._check(most >= 1)
            require_at_most(most, limit)
            skipped = ((-1 - start) * divisor / size - 1).floor().clamp(min=0)
            steps = torch.where(counts > limit, skipped, 0) + torch.arange(most)
        positions = start + (steps + 0.5) * size / divisor
        return [(at, by * (steps < counts) / divisor) for at, by in _taps(positions, length)]

    pixels, items = image.permute(0, 2, 3, 1), rois[:, 0].long()[:, None, None, None, None]
    columns, terms = samples(0, width), []
    for y, y_weight in samples(1, height):
        for x, x_weight in columns:
            values = pixels[items, y[:, :, None, :, None], x[:, None, :, None, :]]
            weights = y_weight[:, :, None, :, None] * x_weight[:, None, :, None, :]
            terms.append(values * weights[..., None])
    return sum(terms[1:], terms[0]).sum((3, 4)).permute(0, 3, 1, 2).contiguous()


def deform_conv2d(
    image: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Samples each tap at its own offset, and then convolves with a 1x1 filter."""
    stride, padding, dilation = options[0:2], options[2:4], options[4:6]
    groups, offset_groups, has_mask = options[6:]
    kernel, (batch, _, *sides) = weight.shape[2:], image.shape
    offset = offset.unflatten(1, (offset_groups, *kernel, 2))

    def taps(axis: int) -> list[tuple[Tensor, Tensor]]:
        tap, place = (
            torch.arange(n)[:, *[None] * (1 - axis)] for n in (kernel[axis], offset.shape[5 + axis])
        )
        at = tap[..., None, None] * dilation[axis] + place * stride[axis] - padding[axis]
        at = at + offset[:, :, :, :, axis]
        return [
            (
                pixel.long().clamp(0).clamp(max=sides[axis] - 1),
                (1 - (at - pixel).abs()) * (pixel >= 0) * (pixel < sides[axis]),
            )
            for pixel in (at.floor(), at.floor() + 1)
        ]

    pixels, terms = image.flatten(2).unflatten(1, (offset_groups, -1)), []
    for y, y_weight in taps(0):
        for x, x_weight in taps(1):
            flat = (y * sides[1] + x).flatten(2)[:, :, None].expand(-1, -1, pixels.shape[2], -1)
            terms.append(pixels.gather(3, flat) * (y_weight * x_weight).flatten(2)[:, :, None])
    sampled = sum(terms[1:], terms[0])
    sampled = sampled * mask.reshape(batch, offset_groups, 1, -1) if has_mask else sampled
    sampled = sampled.reshape(batch, image.shape[1] * math.prod(kernel), *offset.shape[5:])
    return torch.conv2d(sampled, weight.flatten(1)[..., None, None], bias, groups=groups)


def decode_boxes(coder: Any, codes: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    """Replaces `BoxCoder.decode`, which branches on whether there is any box."""
    joined = torch.cat(list(boxes))
    decoded: Tensor = coder.decode_single(codes.flatten(1), joined)
    return torch.unflatten(decoded, 1, (-1, 4))


def paste_masks(masks: Tensor, boxes: Tensor, sides: Sequence[Any], padding: int = 1) -> Any:
    """Resizes each mask into its box with two matmuls, where torchvision loops over the boxes."""
    padded = torch.nn.functional.pad(masks[:, 0], [padding] * 4)
    cells = padded.shape[-1]

    def interpolation(side: int) -> Tensor:
        """Returns the share of each cell in each pixel along one side, as (box, pixel, cell)."""
        low, high = boxes[:, side, None], boxes[:, side + 2, None]
        center, reach = (high + low) * 0.5, (high - low) * 0.5 * (cells / masks.shape[-1])
        first, last = (center - reach).long(), (center + reach).long()
        steps = torch.arange(sides[1 - side]) - first
        at = ((steps + 0.5) * (cells / (last - first + 1).clamp(min=1)) - 0.5).clamp(0, cells - 1)
        shares = (1 - (at[..., None] - torch.arange(cells)).abs()).clamp(min=0)
        return (shares * ((steps >= 0) & (steps <= last - first))[..., None]).to(masks.dtype)

    return (interpolation(1) @ padded @ interpolation(0).mT)[:, None]
