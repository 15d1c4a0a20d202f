"""Rearranges weights as kernels read them. These run at link time, as steps of a WeightPlan."""

from typing import Any

import torch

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
    """Returns (batch..., depth..., columns) as (batch..., panel, depth..., width), zero-padded."""
    padded = torch.nn.functional.pad(matrices, (0, -matrices.shape[-1] % width))
    return torch.unflatten(padded, -1, (-1, width)).movedim(-2, batch_axes)


def filter_matrices(filters: torch.Tensor, groups: int) -> torch.Tensor:
    """Returns (outputs, inputs, taps...) as (group, taps..., inputs, outputs of the group)."""
    return torch.unflatten(filters, 0, (groups, -1)).movedim((2, 1), (-2, -1))


def mirrored_filters(filters: torch.Tensor, groups: int) -> torch.Tensor:
    """Returns the filters of the forward convolution that equals a transposed one."""
    mirrored = filters.flip(list(range(2, filters.dim())))
    return torch.unflatten(mirrored, 0, (groups, -1)).transpose(1, 2).flatten(0, 1)


def winograd_matrices(filters: torch.Tensor, tile: int) -> torch.Tensor:
    """Transforms filters (outputs, inputs, 3, 3) to (tile + 2, tile + 2, inputs, outputs)."""
    transform = torch.tensor(WINOGRAD[tile][1], dtype=torch.float64, device=filters.device)
    return torch.einsum("ah,bw,oihw->abio", transform, transform, filters.double()).float()


def batch_norm_factors(
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    mean: torch.Tensor,
    variance: torch.Tensor,
    eps: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Returns the scale and the shift of each channel, stacked."""
    scale = (1 if weight is None else weight.double()) / (variance.double() + eps).sqrt()
    shift = (0 if bias is None else bias.double()) - mean.double() * scale
    return torch.stack([scale, shift]).to(dtype)


def literal(values: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype)
