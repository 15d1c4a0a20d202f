"""Helpers for reading the nodes of an FX graph."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.operator_schemas import normalize_function


def all_nodes(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """Yields the module's nodes, and those of its `torch.cond` branches."""
    for each in module.modules():
        if isinstance(each, torch.fx.GraphModule):
            yield from each.graph.nodes


def named_arguments(node: Any) -> dict[str, Any]:
    """Returns an operator's arguments by name, with the defaults filled in."""
    bound = normalize_function(node.target, node.args, node.kwargs, None, None, True)
    assert bound
    return bound.kwargs
