"""Implements `precision`: runs matmuls, convolutions and attention in 16 bits, like autocast."""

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
from torch_exporter.lowering.rewriting import RewritingInterpreter

_aten = torch.ops.aten
_MATMULS = {
    getattr(_aten, name)
    for names in (
        "addmm bmm einsum linear matmul mm scaled_dot_product_attention",
        "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution",
    )
    for name in names.split()
}
_COPIES = (_aten._unsafe_view.default, _aten.cat.default, _aten.clone.default, operator.getitem)


def require_effect(request: CompileRequest) -> None:
    """Raises if `precision` applies to no operator, and so would only loosen the tolerances."""
    if not request.settings.get("precision") or request.is_for_debugging:
        return
    graphs = (request.graph.methods[name].program.graph for name in request.signature.methods)
    if not any(_runs_in_half(node) for graph in graphs for node in graph.nodes):
        raise ExportError(
            "`precision` would change nothing: the model has no float32 matmul or convolution "
            "that can run in a lower precision. Remove the attribute."
        )


def half_dtype(request: CompileRequest) -> str | None:
    """Returns the dtype that matmuls are cast to. TF32 needs no cast, as the kernels round."""
    precision: str | None = request.settings.get("precision")
    return None if precision == "tf32" else precision


def interpreter_for(
    precision: str | None, base: type[RewritingInterpreter] = RewritingInterpreter
) -> type[RewritingInterpreter]:
    """Returns `base` extended to cast each matmul's operands down and its result back up."""
    if not precision:
        return base
    half = getattr(torch, precision)

    class Autocast(base):  # type: ignore[misc,valid-type]
        def run_node(self, node: torch.fx.Node) -> Any:
            # Branches stay in float32, since nothing checks that their weights fit `half`.
            self._casts = _runs_in_half(node) and not self.is_branch
            return super().run_node(node)

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if not self._casts:
                return super().call_function(target, args, kwargs)
            args, kwargs = pytree.tree_map_only(torch.Tensor, to_half, (args, kwargs))
            return super().call_function(target, args, kwargs).float()

    def to_half(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(half) if tensor.dtype is torch.float32 else tensor

    return Autocast


def weight_specs(graph: Graph, precision: str | None) -> dict[str, WeightSpec]:
    """Returns the weights' specs. Those that only matmuls read are stored already cast."""
    specs = dict(graph.weights)
    for name, uses in graph.uses_of_constants().items() if precision else ():
        if specs[name].dtype == "float32" and all(_runs_in_half(user) for _, user in uses):
            specs[name] = dataclasses.replace(specs[name], dtype=str(precision))
    return specs


def matmul_weights(graph: Graph, precision: str | None) -> dict[str, str]:
    """Returns the half dtype of each float32 weight that reaches a matmul, for `require_fit`."""
    if not precision:
        return {}
    return {
        name: precision
        for name, uses in graph.uses_of_constants().items()
        if graph.weights[name].dtype == "float32" and any(_reaches_matmul(x) for _, x in uses)
    }


def checked_weights(request: CompileRequest) -> dict[str, torch.Tensor]:
    """Returns the weights with their traced strides. Raises if `precision` does not suit them."""
    weights = request.require_weights()
    require_effect(request)
    require_fit(weights, matmul_weights(request.graph, half_dtype(request)))
    return {name: spec.empty().copy_(weights[name]) for name, spec in request.graph.weights.items()}


def require_fit(weights: Weights, dtypes: Mapping[str, str]) -> None:
    """Raises if a weight overflows the dtype that `dtypes` gives for it."""
    for name, half in dtypes.items():
        weight, dtype = weights[name], getattr(torch, half)
        if (weight.to(dtype).isinf() & weight.isfinite()).any():
            raise ExportError(
                f"A weight of {weight[weight.isfinite()].abs().max():.3g} is too large for "
                f"{dtype}. Choose another `precision`."
            )


def _reaches_matmul(node: torch.fx.Node) -> bool:
    if node.target in _COPIES or getattr(node.target, "is_view", False):
        return any(map(_reaches_matmul, node.users))
    return _runs_in_half(node)


def _runs_in_half(node: torch.fx.Node) -> bool:
    """Whether to cast the node. Additive masks and outer products (rotary angles) need float32."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in _MATMULS or node.meta["val"].dtype is not torch.float32:
        return False
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
    if packet is _aten.scaled_dot_product_attention:
        mask: Any = args[3] if len(args) > 3 else kwargs.get("attn_mask")
        return mask is None or mask.dtype is torch.bool
    return not _is_outer_product(packet, args)


def _is_outer_product(packet: Any, args: Sequence[Any]) -> bool:
    if packet is _aten.einsum:
        return all(statically_known_true(size == 1) for size in _contracted_sizes(*args[:2]))
    if packet in (_aten.addmm, _aten.bmm, _aten.linear, _aten.matmul, _aten.mm):
        left = args[1] if packet is _aten.addmm else args[0]
        return statically_known_true(left.shape[-1] == 1)
    return False


def _contracted_sizes(equation: str, operands: Sequence[torch.Tensor]) -> list[Any]:
    inputs, arrow, result = equation.replace(" ", "").replace("...", "*").partition("->")
    if not arrow:
        result = "*" + "".join(each for each in inputs if inputs.count(each) == 1)
    sizes = []
    for letters, operand in zip(inputs.split(","), operands, strict=True):
        letters = letters.replace("*", "*" * (operand.dim() - len(letters) + 1))
        sizes += [n for each, n in zip(letters, operand.shape, strict=True) if each not in result]
    return sizes
