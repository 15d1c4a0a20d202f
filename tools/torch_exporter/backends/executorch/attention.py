"""Decomposes attention into operators that XNNPACK supports.

Softmax gives NaN for a query whose scores are all minus infinity, where attention gives zeros.
torch's own decomposition looks through all scores for such rows, on portable kernels. This adds one
more key, with the lowest finite score and a value of zero, which gets the weight of such a row.
"""

import math
from collections.abc import Callable

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
_FLOAT32 = torch.finfo(torch.float32)


def additive_mask(mask: torch.Tensor) -> torch.Tensor:
    return torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    additive: Callable[[torch.Tensor], torch.Tensor] = additive_mask,
) -> torch.Tensor:
    *batch, rows, head_dim = query.shape
    is_plain = (
        query.dtype is torch.float32
        and query.dim() == key.dim() == value.dim() == 4
        and isinstance(head_dim, int)
        and head_dim > 0
        and not dropout_p
        and all(map(_needs_no_guard, (*batch, rows, key.shape[-2])))
        and _fixed_batch(query) == _fixed_batch(key) == _fixed_batch(value)
        and isinstance(batch[1], int)
    )
    if not is_plain:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        fallback: torch.Tensor = OPERATOR(*arguments, scale=scale, enable_gqa=enable_gqa)
        return fallback

    length = key.shape[-2]
    query = query * query.new_full([1], head_dim**-0.5 if scale is None else scale)
    scores = torch.bmm(query.flatten(0, 1), key.transpose(-1, -2).flatten(0, 1))
    scores = scores.reshape(*batch, rows, length)
    if is_causal:
        scores = scores + additive_mask(torch.arange(length) <= torch.arange(rows)[:, None])
    if attn_mask is not None:
        scores = scores + additive(attn_mask)
    weights = torch.nn.functional.pad(scores, (1, 0), value=_FLOAT32.min).softmax(-1)
    values = torch.nn.functional.pad(value, (0, 0, 1, 0))
    result = torch.bmm(weights.flatten(0, 1), values.flatten(0, 1))
    # Keys that a mask gives that same score share the weight with the added one.
    real_keys_weight = (1 - weights[..., :1]).clamp(min=_FLOAT32.eps)
    return result.reshape(*batch, rows, value.shape[-1]) / real_keys_weight


def _fixed_batch(tensor: torch.Tensor) -> list[int | None]:
    """Returns the batch and head sizes, with None for symbolic ones, which cannot broadcast."""
    return [size if isinstance(size, int) else None for size in tensor.shape[:2]]


def _needs_no_guard(size: int | torch.SymInt) -> bool:
    """Whether reshaping can tell without a guard if the size is 1. It cannot for n - 1."""
    return isinstance(size, int) or size.node.expr.is_Symbol or statically_known_true(size > 1)
