"""Decides which weights are stored in a half type or in int8."""

import torch

from torch_kernels.ir import Method, Size, Value
from torch_kernels.quant.weights import to_half

_FEWEST_TERMS = 32  # With fewer, quantizing the input costs more than int8 saves.
_MOST_TERMS = 2**31 // (255 * 64)  # More could overflow the int32 accumulator.


def in_precision(method: Method, matrices: Value) -> Value:
    """Returns a matmul's right side, cast to the rule's `precision` if it is a float32 weight."""
    precision = method.options.precision
    if not precision or not matrices.is_weight or matrices.dtype is not torch.float32:
        return matrices
    # An outer product makes rotary angles, where a large position would magnify the error.
    if matrices.shape[-2] == 1:
        return matrices
    return method.precompute(to_half, matrices, getattr(torch, precision))


def wants_int8(method: Method) -> bool:
    """Returns whether `quantize` applies to the operator that is being lowered."""
    return bool(method.options.quantize) and not method.keeps_float(method.submodule)


def can_use_int8(method: Method, matrices: Value, terms: Size) -> bool:
    """Returns whether to quantize a matmul that sums `terms` terms, given its right side."""
    is_eligible = matrices.is_weight and matrices.dtype is torch.float32
    return wants_int8(method) and is_eligible and _FEWEST_TERMS <= terms <= _MOST_TERMS
