"""Runs the matrix products of a float32 graph in a half type, as autocast would."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from torch_exporter.backends import CompileRequest
from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.errors import ExportError
from torch_exporter.lowering.rewriting import Rewriting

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
_COPIES = (_aten._unsafe_view.default, _aten.cat.default, _aten.clone.default, operator.getitem)


def require_an_effect(request: CompileRequest) -> None:
    """Otherwise the attribute would only loosen the tests' tolerance."""
    if not request.settings.get("precision") or request.is_for_debugging:
        return
    graphs = (request.graph.methods[name].program.graph for name in request.signature.methods)
    if not any(_can_narrow(node) for graph in graphs for node in graph.nodes):
        raise ExportError(
            "`precision` would change nothing: no float32 product or convolution can be "
            "narrowed. Leave it out."
        )


def half_type(request: CompileRequest) -> str | None:
    """Returns the type that products are cast to. TF32 needs no cast, as the kernels round."""
    asked: str | None = request.settings.get("precision")
    return None if asked == "tf32" else asked


def interpreter_for(precision: str | None, base: type[Rewriting] = Rewriting) -> type[Rewriting]:
    if not precision:
        return base
    half = getattr(torch, precision)

    class InHalfPrecision(base):  # type: ignore[misc,valid-type]
        def run_node(self, node: torch.fx.Node) -> Any:
            # Nothing checks that the weights which a branch reads fit the half type.
            self._is_narrowed = _can_narrow(node) and not self.is_branch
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


def weights_in_products(graph: Graph, precision: str | None) -> dict[str, str]:
    """The half type that each must fit, be it stored in that or cast by each call."""
    if not precision:
        return {}
    return {
        name: precision
        for name, uses in graph.uses_of_constants().items()
        if graph.weights[name].dtype == "float32" and any(_reaches_product(x) for _, x in uses)
    }


def require_fit(weights: Weights, dtypes: Mapping[str, str]) -> None:
    for name, dtype in dtypes.items():
        narrowed_weight(weights[name], getattr(torch, dtype))


def narrowed_weight(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = weight.to(dtype)
    if result is not weight and not weight.is_meta and (result.isinf() & weight.isfinite()).any():
        raise ExportError(
            f"A weight of {weight[weight.isfinite()].abs().max():.3g} is too large for {dtype}. "
            "Choose another `precision`."
        )
    return result


def _reaches_product(node: torch.fx.Node) -> bool:
    if node.target in _COPIES or getattr(node.target, "is_view", False):
        return any(map(_reaches_product, node.users))
    return _can_narrow(node)


def _can_narrow(node: torch.fx.Node) -> bool:
    """A half type can hold neither an additive mask nor the angles of long positions."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in _PRODUCTS or node.meta["val"].dtype is not torch.float32:
        return False
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if packet is _aten.scaled_dot_product_attention:
        mask: Any = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        return mask is None or mask.dtype is torch.bool
    return not _is_outer_product(packet, args)


def _is_outer_product(packet: Any, args: Sequence[Any]) -> bool:
    if packet is _aten.einsum:
        return all(statically_known_true(size == 1) for size in _summed_sizes(*args[:2]))
    if packet in (_aten.addmm, _aten.bmm, _aten.linear, _aten.matmul, _aten.mm):
        left = args[1] if packet is _aten.addmm else args[0]
        return statically_known_true(left.shape[-1] == 1)
    return False


def _summed_sizes(equation: str, operands: Sequence[torch.Tensor]) -> list[Any]:
    factors, arrow, result = equation.replace(" ", "").replace("...", "*").partition("->")
    if not arrow:
        result = "*" + "".join(each for each in factors if factors.count(each) == 1)
    sizes = []
    for letters, operand in zip(factors.split(","), operands, strict=True):
        letters = letters.replace("*", "*" * (operand.dim() - len(letters) + 1))
        sizes += [n for each, n in zip(letters, operand.shape, strict=True) if each not in result]
    return sizes
