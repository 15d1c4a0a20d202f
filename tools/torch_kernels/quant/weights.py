"""Converts weights at link time. int8 is symmetric per-channel quantization to [-64, 64]."""

import torch

from torch_kernels.errors import KernelError

# A wider range could saturate `vpmaddubsw`, which adds two byte products in 16 bits.
_LARGEST_INT8 = 64


def to_half(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts a weight to a half type. Raises KernelError if that overflows."""
    result = weight.to(dtype)
    if not weight.is_meta and (result.isinf() & weight.isfinite()).any():
        raise KernelError(
            f"A weight of {weight[weight.isfinite()].abs().max():.3g} is too large for {dtype}. "
            "Choose another `precision`."
        )
    return result


def int8_words(matrices: torch.Tensor, batch_axes: int) -> torch.Tensor:
    """Quantizes (batch..., depth..., columns), and packs the last depth axis four to an int32."""
    quantized = _quantize(matrices, batch_axes)[0].to(torch.int8)
    padded = torch.nn.functional.pad(quantized, (0, 0, 0, -quantized.shape[-2] % 4))
    fours = torch.unflatten(padded, -2, (-1, 4)).transpose(-1, -2)
    return fours.clone(memory_format=torch.contiguous_format).view(torch.int32).squeeze(-1)


def int8_factors(matrices: torch.Tensor, batch_axes: int) -> torch.Tensor:
    """Returns (2, batch..., columns): each column's scale, and its sum once dequantized."""
    quantized, scale = _quantize(matrices, batch_axes)
    depth = list(range(batch_axes, matrices.dim() - 1))
    scale = scale.squeeze(depth)
    return torch.stack([scale, quantized.sum(depth) * scale])


def _quantize(matrices: torch.Tensor, batch_axes: int) -> tuple[torch.Tensor, torch.Tensor]:
    depth = list(range(batch_axes, matrices.dim() - 1))
    scale = matrices.abs().amax(depth, keepdim=True) / _LARGEST_INT8
    # A weight that is not finite still reaches the result, through its column's scale.
    return (matrices / scale).nan_to_num(0).round().clamp(-_LARGEST_INT8, _LARGEST_INT8), scale
