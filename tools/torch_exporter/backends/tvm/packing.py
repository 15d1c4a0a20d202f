"""Lays weights out as kernels read them. These run at link time, as steps of the recipe."""

from typing import Any

import torch

from torch_exporter.lowering.precision import narrowed_weight

# x86 adds two products of bytes in 16 bits, and saturates. 2 * 255 * 64 still fits.
_LARGEST_INT8 = 64

# Winograd's minimal filtering for 3 taps, by outputs per tile: the matrices for the input, the
# filter and the output. They interpolate at 0, 1, -1 (and 2, -2) and infinity.
WINOGRAD: dict[int, tuple[list[list[float]], ...]] = {
    2: (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [1 / 2, 1 / 2, 1 / 2], [1 / 2, -1 / 2, 1 / 2], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    ),
    4: (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        [
            [1 / 4, 0, 0],
            [-1 / 6, -1 / 6, -1 / 6],
            [-1 / 6, 1 / 6, -1 / 6],
            [1 / 24, 1 / 12, 1 / 6],
            [1 / 24, -1 / 12, 1 / 6],
            [0, 0, 1],
        ],
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    ),
}


def panels(matrices: torch.Tensor, batch_axes: int, width: int) -> torch.Tensor:
    """(batch..., depth..., columns) becomes (batch..., panel, depth..., width), zero-padded."""
    padded = torch.nn.functional.pad(matrices, (0, -matrices.shape[-1] % width))
    return torch.unflatten(padded, -1, (-1, width)).movedim(-2, batch_axes)


def filter_matrices(filters: torch.Tensor, groups: int) -> torch.Tensor:
    """(outputs, inputs, taps...) becomes (group, taps..., inputs, outputs of the group)."""
    return torch.unflatten(filters, 0, (groups, -1)).movedim((2, 1), (-2, -1))


def mirrored_filters(filters: torch.Tensor, groups: int) -> torch.Tensor:
    """Of the plain convolution that does the work of a transposed one."""
    mirrored = filters.flip(list(range(2, filters.dim())))
    return torch.unflatten(mirrored, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def winograd_matrices(filters: torch.Tensor, tile: int) -> torch.Tensor:
    """(outputs, inputs, 3, 3) becomes (tile + 2, tile + 2, inputs, outputs)."""
    transform = torch.tensor(WINOGRAD[tile][1], dtype=torch.float64, device=filters.device)
    return torch.einsum("ah,bw,oihw->abio", transform, transform, filters.double()).float()


def narrowed(weights: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return narrowed_weight(weights, dtype)


def int8_words(matrices: torch.Tensor, batch_axes: int) -> torch.Tensor:
    """(batch..., depth..., columns), rounded. Four terms of the last depth axis share an int32."""
    steps = _int8_steps(matrices, batch_axes)[0].to(torch.int8)
    padded = torch.nn.functional.pad(steps, (0, 0, 0, -steps.shape[-2] % 4))
    fours = torch.unflatten(padded, -2, (-1, 4)).transpose(-1, -2)
    return fours.clone(memory_format=torch.contiguous_format).view(torch.int32).squeeze(-1)


def int8_factors(matrices: torch.Tensor, batch_axes: int) -> torch.Tensor:
    """(2, batch..., columns): the size of a column's step, and the sum of its rounded weights."""
    steps, size = _int8_steps(matrices, batch_axes)
    depth = list(range(batch_axes, matrices.dim() - 1))
    size = size.squeeze(depth)
    return torch.stack([size, steps.sum(depth) * size])


def _int8_steps(matrices: torch.Tensor, batch_axes: int) -> tuple[torch.Tensor, torch.Tensor]:
    depth = list(range(batch_axes, matrices.dim() - 1))
    size = matrices.abs().amax(depth, keepdim=True) / _LARGEST_INT8
    # A weight that is not finite shows through the size.
    steps = (matrices / size).nan_to_num(0).round().clamp(-_LARGEST_INT8, _LARGEST_INT8)
    return steps, size


def batch_norm_factors(
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    eps: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The scale and the shift of each channel."""
    scale = (1 if weight is None else weight.double()) / (variance.double() + eps).sqrt()
    shift = (0 if bias is None else bias.double()) - mean.double() * scale
    return torch.stack([scale, shift]).to(dtype)


def literal(values: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)
