"""How each dtype is stored and computed, and its range."""

import math

import torch


def storage_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of a buffer. TVM would need more passes for bool and bfloat16 ones."""
    return {torch.bool: torch.uint8, torch.bfloat16: torch.int16}.get(dtype, dtype)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of arithmetic, which is float32 for the half types."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return math.inf
    return True if dtype is torch.bool else torch.iinfo(dtype).max
