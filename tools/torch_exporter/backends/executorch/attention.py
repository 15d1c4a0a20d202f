"""Attention in operators that XNNPACK takes.

torch's own decomposition looks through all scores for rows that are wholly masked, on portable
kernels. This looks through the mask, which all heads share.
"""

import functools
import math
from collections.abc import Callable

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

OPERATOR = torch.ops.aten.scaled_dot_product_attention.default


def open_mask(mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What to add to the scores, and a factor that zeroes each query that sees no key."""
    mask = _additive(mask) if mask.dtype is torch.bool else mask
    sees_any = (mask != -math.inf).any(-1, keepdim=True)
    return torch.where(sees_any, mask, 0.0), sees_any.float()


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
    open_mask: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]] = open_mask,
) -> torch.Tensor:
    *batch, rows, depth = query.shape
    is_plain = (
        query.dtype is torch.float32
        and query.dim() == key.dim() == value.dim() == 4
        and isinstance(depth, int)
        and depth > 0
        and not dropout_p
        and all(map(_needs_no_guard, (*batch, rows, key.shape[-2])))
        and _fixed_batch(query) == _fixed_batch(key) == _fixed_batch(value)
        and isinstance(batch[1], int)
    )
    if not is_plain:
        arguments = query, key, value, attn_mask, dropout_p, is_causal
        stock: torch.Tensor = OPERATOR(*arguments, scale=scale, enable_gqa=enable_gqa)
        return stock

    length = key.shape[-2]
    query = query * query.new_full([1], depth**-0.5 if scale is None else scale)
    scores = torch.bmm(query.flatten(0, 1), key.transpose(-1, -2).flatten(0, 1))
    scores = scores.reshape(*batch, rows, length)
    sees_any = None
    if is_causal:
        scores = scores + _additive(torch.arange(length) <= torch.arange(rows)[:, None])
    if attn_mask is not None:
        offsets, sees_any = open_mask(attn_mask)
        scores = scores + offsets
    result = torch.bmm(scores.softmax(-1).flatten(0, 1), value.flatten(0, 1))
    result = result.reshape(*batch, rows, value.shape[-1])
    return result if sees_any is None else result * sees_any


def sharing_masks() -> Callable[..., torch.Tensor]:
    """`attend` for one trace of a pure graph, which opens a mask once for all its layers."""
    return functools.partial(attend, open_mask=functools.cache(open_mask))


def _fixed_batch(tensor: torch.Tensor) -> list[int | None]:
    """Sizes that vary cannot broadcast, so they are equal, though export may not know it yet."""
    return [size if isinstance(size, int) else None for size in tensor.shape[:2]]


def _needs_no_guard(size: int | torch.SymInt) -> bool:
    """Reshaping asks whether a size is 1, which export cannot leave open for one such as n - 1."""
    return isinstance(size, int) or size.node.expr.is_Symbol or statically_known_true(size > 1)


def _additive(is_visible: torch.Tensor) -> torch.Tensor:
    return torch.where(is_visible, 0.0, -math.inf)
