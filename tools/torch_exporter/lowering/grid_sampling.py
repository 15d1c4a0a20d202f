"""Rewrites `grid_sample` on images so that a NaN in the first pixel does not spread.

For a neighbour outside the image, torch's decomposition reads the first pixel and multiplies it by
zero. If that pixel is NaN or infinite, so is the result.
"""

from typing import Any

import torch
from torch._decomp import decomposition_table  # The public table omits core operators.
from torch.fx import Node

aten = torch.ops.aten
_BICUBIC = 2


def _grid_sample(node: Node, image: torch.Tensor, grid: torch.Tensor, *options: Any) -> Any:
    """Samples the image without its first pixel, and adds that pixel where it has any weight."""
    if image.dim() != 4:
        return NotImplemented
    decomposition = decomposition_table[aten.grid_sampler_2d.default]
    mode, padding, _ = options
    if mode == _BICUBIC and padding:  # Every neighbour is then inside the image.
        return decomposition(image, grid, *options)
    is_first = (torch.arange(image.shape[2])[:, None] + torch.arange(image.shape[3])) == 0
    only_first = is_first.to(image.dtype).expand(image.shape[0], 1, -1, -1)
    rest, weight = (
        decomposition(each, grid, *options)
        for each in (torch.where(is_first, 0, image), only_first)
    )
    return rest + torch.where(weight == 0, 0, weight * image[..., :1, :1])


REWRITES = dict.fromkeys([aten.grid_sampler.default, aten.grid_sampler_2d.default], _grid_sample)
