"""Runs the matrix products of a float32 graph in a half type, as autocast would."""

from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_exporter.backends.origins import NotingOrigins

_PRODUCTS = {
    getattr(torch.ops.aten, name)
    for name in [
        "addmm",
        "baddbmm",
        "bmm",
        "conv1d",
        "conv2d",
        "conv3d",
        "conv_transpose1d",
        "conv_transpose2d",
        "conv_transpose3d",
        "convolution",
        "einsum",
        "linear",
        "matmul",
        "mm",
        "scaled_dot_product_attention",
    ]
}


def interpreter_for(precision: str | None) -> type[torch.fx.Interpreter]:
    if not precision:
        return NotingOrigins
    half = getattr(torch, precision)

    class InHalfPrecision(NotingOrigins):
        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
            is_product = getattr(target, "overloadpacket", None) in _PRODUCTS
            if not is_product or tensors[0].dtype is not torch.float32:
                return super().call_function(target, args, kwargs)
            args, kwargs = pytree.tree_map_only(torch.Tensor, narrowed, (args, kwargs))
            return super().call_function(target, args, kwargs).float()

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(half) if tensor.dtype is torch.float32 else tensor

    return InHalfPrecision
