"""What compiling and linking agree on."""

import torch

LIBRARY = "library.so"
RECIPE = "recipe.json"
DETAILS = "details.json"


def stored_as(dtype: torch.dtype) -> torch.dtype:
    """TVM needs more passes for buffers of these two, so kernels see their bits."""
    return {torch.bool: torch.uint8, torch.bfloat16: torch.int16}.get(dtype, dtype)
