"""Rearranges weights as kernels read them. These run at link time, as steps of a WeightPlan."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

# A panel's row is one cache line of float32 on every CPU, so that all levels share the weights.
PANEL_WIDTH = 16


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


def phase_filters(
    filters: torch.Tensor, groups: int, strides: Sequence[int], phases: Sequence[Sequence[int]]
) -> torch.Tensor:
    """Returns the forward filters for some phases of a transposed convolution.

    `phases` has a start and an end for each axis. The result's outputs are (group, phases...,
    output of the group).
    """
    parts = []
    for starts in itertools.product(*(range(*each) for each in phases)):
        taps = [slice(start, None, step) for start, step in zip(starts, strides, strict=True)]
        own = filters[(slice(None), slice(None), *taps)]
        parts.append(torch.unflatten(mirrored_filters(own, groups), 0, (groups, -1)))
    return torch.cat(parts, 1).flatten(0, 1)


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
