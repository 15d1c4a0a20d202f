"""Decides which nodes go into engines, and which stay in torch."""

import collections
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from torch_artifacts.signature import Dim
from torch_exporter.backends.tensorrt import torch_trt
from torch_exporter.backends.tensorrt.engines import DTYPES, may_be_empty
from torch_exporter.backends.tensorrt.settings import Settings
from torch_exporter.errors import ExportError
from torch_exporter.lowering.provenance import origin_of

_MAX_LISTED = 8


def operators_in(module: torch.fx.GraphModule) -> list[Node]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


def count_operators(modules: Iterable[torch.fx.GraphModule]) -> dict[str, int]:
    nodes = (node for module in modules for node in operators_in(module))
    names = (str(node.target) for node in nodes if isinstance(node.target, torch._ops.OperatorBase))
    return dict(sorted(collections.Counter(names).items()))


def require_known_names(modules: Iterable[torch.fx.GraphModule], settings: Settings) -> None:
    nodes = [node for module in modules for node in operators_in(module)]
    for attribute, matches, known in (
        ("torch_executed_ops", _is_operator, {origin_of(node).operator for node in nodes}),
        ("torch_executed_modules", _is_within, {origin_of(node).submodule for node in nodes}),
    ):
        for name in getattr(settings, attribute):
            if not any(matches(node, name) for node in nodes):
                listed = ", ".join(sorted(each for each in known if each and each[0] != "<"))
                raise ExportError(
                    f"`{attribute}` names '{name}', but the graph has only: {listed}."
                )


def require_all_converted(module: torch.fx.GraphModule, symbols: Collection[Any]) -> None:
    unsupported = {
        f"{origin_of(node).operator}{reason}{origin_of(node).place}": None
        for node in operators_in(module)
        if (reason := _unsupported_reason(node, symbols)) is not None
    }
    if unsupported:
        raise ExportError(
            "\n  ".join(["TensorRT does not support:", *list(unsupported)[:_MAX_LISTED]])
            + "\nWith `require_full_compilation = False`, such operators stay in torch. Some "
            "are supported only with fixed sizes: pin the dims, or try the option "
            "`assume_dynamic_shape_support`."
        )


def split(
    module: torch.fx.GraphModule, settings: Settings, symbols: Mapping[Any, Dim]
) -> tuple[torch.fx.GraphModule, list[str]]:
    def is_supported(node: Node) -> bool:
        if node.target is operator.getitem:
            return is_supported(node.all_input_nodes[0])
        return (
            _unsupported_reason(node, symbols) is None
            and not may_be_empty(node.meta.get("val"), symbols)
            and not any(_is_operator(node, name) for name in settings.torch_executed_ops)
            and not any(_is_within(node, name) for name in settings.torch_executed_modules)
        )

    return torch_trt.split(module, is_supported, settings.block_size)


def _is_operator(node: Node, name: str) -> bool:
    """Whether `name` is the node's original or lowered operator, with or without an overload."""
    name = name.removeprefix("torch.ops.")
    operators = origin_of(node).operator, str(node.target)
    return any(name in (each, each.rpartition(".")[0]) for each in operators)


def _is_within(node: Node, path: str) -> bool:
    return f"{origin_of(node).submodule}.".startswith(f"{path}.") and bool(path)


def _unsupported_reason(node: Node, symbols: Collection[Any]) -> str | None:
    """Returns None if an engine can run the node, or else text to follow the operator's name."""
    values = [each.meta.get("val") for each in (node, *node.all_input_nodes)]
    for value in pytree.tree_leaves(values):
        is_tensor = isinstance(value, torch.Tensor)
        if is_tensor and value.dtype not in DTYPES:
            return f" on {value.dtype}"
        for size in value.shape if is_tensor else [value]:
            if isinstance(size, torch.SymFloat | torch.SymBool):
                return " on a size that is not a whole number"
            if isinstance(size, torch.SymInt) and not size.node.expr.free_symbols <= set(symbols):
                return " with a size that depends on a tensor's values"
    return None if node.op == "call_function" and torch_trt.has_converter(node) else ""
