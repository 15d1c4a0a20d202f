"""Runs the matrix products of a float32 graph in a half type, as autocast would."""

import dataclasses
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_exporter.backends.origins import NotingOrigins
from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.errors import ExportError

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
        def run_node(self, node: torch.fx.Node) -> Any:
            self._is_narrowed = _is_float32_product(node)
            return super().run_node(node)

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if not self._is_narrowed:
                return super().call_function(target, args, kwargs)
            args, kwargs = pytree.tree_map_only(torch.Tensor, narrowed, (args, kwargs))
            return super().call_function(target, args, kwargs).float()

    def narrowed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(half) if tensor.dtype is torch.float32 else tensor

    return InHalfPrecision


def weight_specs(graph: Graph, precision: str | None) -> dict[str, WeightSpec]:
    """Those that only products read get the half type, which spares each call a cast."""
    specs = dict(graph.weights)
    for name, uses in graph.uses_of_constants().items() if precision else ():
        if specs[name].dtype == "float32" and all(_is_float32_product(user) for _, user in uses):
            specs[name] = dataclasses.replace(specs[name], dtype=str(precision))
    return specs


def narrowed_weight(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = weight.to(dtype)
    if result is not weight and not weight.is_meta and (result.isinf() & weight.isfinite()).any():
        raise ExportError(
            f"A weight of {weight[weight.isfinite()].abs().max():.3g} is too large for {dtype}. "
            "Choose another `precision`."
        )
    return result


def _is_float32_product(node: torch.fx.Node) -> bool:
    is_product = getattr(node.target, "overloadpacket", None) in _PRODUCTS
    return is_product and node.meta["val"].dtype is torch.float32
