"""Helpers for back ends that choose other memory formats than the graph was traced with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq


def are_known_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Returns whether two shapes or strides are equal at all sizes. It adds no guard."""
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def memory_format_of(tensor: torch.Tensor) -> torch.memory_format:
    """Returns the format that operators propagate. A 1x1 image can be contiguous in both."""
    with disable_proxy_modes_tracing():  # Its sizes may belong to an earlier trace.
        return suggest_memory_format(tensor)


def is_row_major(tensor: torch.Tensor) -> bool:
    return is_contiguous_or_false(tensor) and memory_format_of(tensor) is torch.contiguous_format


def restore_format(node: Node, memory_format: torch.memory_format, users: list[Node]) -> None:
    """Makes `users` read a copy of `node`. contiguous() would skip one pixel or one channel."""
    with node.graph.inserting_after(node):
        copy = node.graph.call_function(
            torch.ops.aten.clone.default, (node,), {"memory_format": memory_format}
        )
    copy.meta["val"] = node.meta["val"]
    for user in users:
        user.replace_input_with(node, copy)


def reads_hidden_strides(node: Node) -> bool:
    """Whether the node is an as_strided whose result depends on how its input is stored."""
    if node.target is not torch.ops.aten.as_strided.default:
        return False
    tensor = node.all_input_nodes[0].meta["val"]
    with disable_proxy_modes_tracing():
        is_whole = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.itemsize
        return not (tensor.is_contiguous() and statically_known_true(is_whole))
