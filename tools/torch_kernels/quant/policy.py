"""Decides which weights are stored in a half type, in int8 or in int4."""

import dataclasses

import torch

from torch_kernels.ir import Method, Size, Value
from torch_kernels.quant.groups import GROUP_SIZE
from torch_kernels.quant.weights import to_half

_FEWEST_TERMS = 32  # With fewer, quantizing the input costs more than int8 saves.
_MOST_TERMS = 2**31 // (255 * 64)  # More could overflow the int32 accumulator.
_FEWEST_TABLE_ELEMENTS = 2**20  # A smaller table, as of positions, would save little.


@dataclasses.dataclass(frozen=True)
class WeightFormat:
    bits: int
    group_size: int | None  # How many terms share a scale. With None, a whole channel does.


INT8_PER_CHANNEL = WeightFormat(8, None)
INT8_IN_GROUPS = WeightFormat(8, GROUP_SIZE)
INT4_IN_GROUPS = WeightFormat(4, GROUP_SIZE)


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


def matmul_format(method: Method, matrices: Value) -> WeightFormat | None:
    """Returns how to quantize a matmul's right side, or None to leave it in floats."""
    if not can_use_int8(method, matrices, matrices.shape[-2]):
        return None
    if matrices.rank > 2 or matrices.shape[0] % GROUP_SIZE or not _wants_groups(method):
        return INT8_PER_CHANNEL
    # A tied head shares the table's int8, and errors there would reach the logits undamped.
    is_int4 = method.options.quantize == "int4" and matrices.step not in method.embedding_tables
    return INT4_IN_GROUPS if is_int4 else INT8_IN_GROUPS


def can_quantize_table(method: Method, table: Value) -> bool:
    """Returns whether to store an embedding table as INT8_IN_GROUPS."""
    is_large = table.is_weight and table.numel >= _FEWEST_TABLE_ELEMENTS
    fits = is_large and table.shape[1] % GROUP_SIZE == 0
    return bool(fits and can_use_int8(method, table, table.shape[1]) and _wants_groups(method))


def _wants_groups(method: Method) -> bool:
    """A method with state is taken to generate. That waits for memory, so groups cost little."""
    return method.options.quantize == "int4" or bool(method.state)
