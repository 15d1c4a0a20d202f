"""Scaled dot-product attention. The target chooses the algorithm."""

import math

import torch

from torch_kernels.dtypes import compute_dtype
from torch_kernels.errors import Unsupported
from torch_kernels.ir import Expr, Index, Kernel, Method, Result, Value
from torch_kernels.ir.sizes import prod
from torch_kernels.ir.target import Attention
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, lowers


@lowers(aten.scaled_dot_product_attention.default)
def _attention(
    method: Method,
    out: Result,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    dropout: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if dropout:
        raise Unsupported("with dropout")
    if keys.shape[-2] == 0 or prod(out.shape) == 0:
        return full(method, out, 0)
    shared = keys.repeats_heads_of, values.repeats_heads_of
    if shared[0] and shared[1] and shared[0].shape[1] == shared[1].shape[1] and len(out.shape) == 4:
        keys, values, enable_gqa = shared[0], shared[1], True
    (length, depth), dtype = keys.shape[-2:], compute_dtype(out.dtype)
    mask = mask and method.materialize(mask).expand([*out.shape[:-1], length])

    def masked(kernel: Kernel, score: Expr, index: Index) -> Expr:
        if scale is None:
            score *= 1 / kernel.number(depth, dtype).intrinsic("sqrt")
        else:
            score *= kernel.number(scale, dtype)
        if mask and mask.dtype is torch.bool:
            score = mask.load(kernel, index).select(score, score - math.inf)
        elif mask:
            score = score + mask.load(kernel, index).to(dtype)
        if is_causal:
            score = (kernel.number(index[-1]) <= kernel.number(index[-2])).select(score, -math.inf)
        return score

    attention = Attention(out, queries, keys, values, masked, mask, is_causal, enable_gqa)
    return method.target.attention(method, attention)
