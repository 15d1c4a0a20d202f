"""Runs the matrix products of a float32 graph in a half type, as autocast would."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from torch_exporter.backends.origins import NotingOrigins
from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.errors import ExportError

_aten = torch.ops.aten
_PRODUCTS = {
    getattr(_aten, name)
    for name in [
        "addmm",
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
            self._is_narrowed = _can_narrow(node)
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
        if specs[name].dtype == "float32" and all(_can_narrow(user) for _, user in uses):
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


def _can_narrow(node: torch.fx.Node) -> bool:
    """A half type can hold neither an additive mask nor the angles of long positions."""
    operator = getattr(node.target, "overloadpacket", None)
    if operator not in _PRODUCTS or node.meta["val"].dtype is not torch.float32:
        return False
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if operator is _aten.scaled_dot_product_attention:
        mask: Any = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        return mask is None or mask.dtype is torch.bool
    return not _is_outer_product(operator, args)


def _is_outer_product(operator: Any, args: Sequence[Any]) -> bool:
    if operator is _aten.einsum:
        factors, arrow, result = args[0].partition("->")
        letters = list(filter(str.isalpha, factors))
        return set(letters) <= set(result) if arrow else len(set(letters)) == len(letters)
    if operator in (_aten.addmm, _aten.bmm, _aten.linear, _aten.matmul, _aten.mm):
        left = args[1] if operator is _aten.addmm else args[0]
        return statically_known_true(left.shape[-1] == 1)
    return False
