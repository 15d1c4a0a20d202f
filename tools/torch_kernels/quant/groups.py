"""Weights in groups of 32 terms, each group with a scale of its own. It runs at link time.

A language model's weights and activations have outliers, which one scale for a whole channel or
row would round everything else away for.

A column of the matrix becomes a column of int32 words, in blocks of two groups. A block's first
word holds the two scales as bfloat16, the first in its low half. Each group's words follow:

- In 8 bits, word n holds terms 4n to 4n + 3 as signed bytes, from -127 to 127.
- In 4 bits, word n holds those terms in the low halves of its bytes, and the 16 later terms in the
  high halves. Each is stored plus 8, and so runs from 0 to 15.
"""

import torch

GROUP_SIZE = 32
INT4_ZERO_POINT = 8
_COLUMNS_AT_ONCE = 256  # They fit in the CPU's cache.
_INT8_SCALES = 6
# What a group's largest weight may be mapped to. Beyond -8 it is clipped, and the others gain.
_INT4_EXTREMES = (-7.1, -7.4, -7.7, -8.0, -8.3, -8.6, -8.9)


def block_words(bits: int) -> int:
    return 1 + 2 * bits


def grouped_words(matrix: torch.Tensor, bits: int) -> torch.Tensor:
    """Quantizes (terms, columns) to (words, columns)."""
    blocks = -(-len(matrix) // (2 * GROUP_SIZE))
    words = matrix.new_empty(blocks * block_words(bits), matrix.shape[1], dtype=torch.int32)
    for start in () if matrix.is_meta else range(0, matrix.shape[1], _COLUMNS_AT_ONCE):
        part = matrix[:, start : start + _COLUMNS_AT_ONCE].T
        part = torch.nn.functional.pad(part, (0, -len(matrix) % (2 * GROUP_SIZE)))
        groups = part.reshape(-1, blocks, 2, GROUP_SIZE).contiguous()
        scales, as_bytes = _int8(groups) if bits == 8 else _int4(groups)
        block = [each.flatten(2).view(torch.int32) for each in (scales, as_bytes)]
        words[:, start : start + _COLUMNS_AT_ONCE] = torch.cat(block, 2).flatten(1).T
    return words


def _int8(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes for each group the scale with the least squared error, of a few that clip nothing."""
    largest = groups.abs().amax(-1, keepdim=True)
    best, least = (largest / 127).bfloat16(), torch.full_like(largest, torch.inf)
    for step in range(_INT8_SCALES):
        # Each step is one of bfloat16's. The half keeps the first from being rounded down.
        scales = (largest * ((1 + (step + 0.5) * 2**-7) / 127)).bfloat16()
        levels = groups / scales
        error = (levels - levels.round()).square_().sum(-1, keepdim=True)
        best, least = torch.where(error < least, scales, best), least.minimum(error)
    return best, _rounded(groups, best, -127, 127).to(torch.int8)


def _int4(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes for each group the scale with the least squared error."""
    extreme = groups.gather(-1, groups.abs().argmax(-1, keepdim=True))
    # Weights are scaled to at most 1, so that their squares neither overflow nor vanish.
    unit = (groups / extreme).nan_to_num(0, 0, 0)
    best, best_fit = torch.zeros_like(extreme), torch.zeros_like(extreme)
    for target in _INT4_EXTREMES:
        levels = (unit * target).round_().clamp_(-8, 7)
        product = (levels * unit).sum(-1, keepdim=True)
        scale = (product / levels.square_().sum(-1, keepdim=True)).nan_to_num(0)
        best = torch.where(scale * product > best_fit, scale, best)
        best_fit = best_fit.maximum(scale * product)
    scales = (best * extreme).bfloat16()
    low, high = (_rounded(groups, scales, -8, 7) + INT4_ZERO_POINT).to(torch.uint8).chunk(2, -1)
    return scales, low | high << 4


def _rounded(groups: torch.Tensor, scales: torch.Tensor, low: int, high: int) -> torch.Tensor:
    # A weight that is not finite still reaches the result, through its group's scale.
    return (groups / scales).nan_to_num(0).round().clamp(low, high)
