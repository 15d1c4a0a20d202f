"""Rearranges a layer's weight as kernels/ reads it. Linking does this, so it needs no compiler."""

import dataclasses

import torch

_PANEL = 16  # kPanel in kernels/layer.h.


@dataclasses.dataclass(frozen=True)
class Packing:
    groups: int = 1
    is_depthwise: bool = False
    is_transposed: bool = False  # Whether the weight is (inputs, outputs), as in `addmm`.

    def __call__(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns (group, panel, taps..., input, column), or if depthwise (taps..., channel)."""
        if self.is_depthwise:
            return weight.movedim(0, -1).flatten()
        weight = weight.t() if self.is_transposed else weight
        matrices = torch.unflatten(weight, 0, (self.groups, -1)).movedim((2, 1), (-2, -1))
        padded = torch.nn.functional.pad(matrices, (0, -matrices.shape[-1] % _PANEL))
        return torch.unflatten(padded, -1, (-1, _PANEL)).movedim(-2, 1).flatten()
