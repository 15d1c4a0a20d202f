"""Finds the most that a traced size can be. The state of tracing that it reads is private."""

import sys
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

# The first three keep the other axes as they are.
_SELECTIONS = (
    "slice",
    "slice_copy",
    "unique_dim",
    "_unique2",
    "masked_select",
    "nonzero",
    "unique_consecutive",
)


def upper_bound(length: int | torch.SymInt) -> int | None:
    """Returns the most that the length can be at any sizes and values, if tracing found a limit."""
    if isinstance(length, int):
        return length
    node: Any = length.node
    ranges = node.shape_env.var_to_range
    # Tracing raises a dim's minimum to 2, though a call may give it 0 or 1.
    widened = {
        symbol: ranges[symbol] if ranges[symbol].lower > 2 else ranges[symbol] | ValueRanges(0, 0)
        for symbol in node.expr.free_symbols
    }
    upper = bound_sympy(node.expr, widened).upper
    return int(upper) if isinstance(upper, sympy.Integer) and upper < sys.maxsize - 1 else None


def with_symbols_at(size: Any, value: int) -> int:
    """Evaluates a traced size with every symbol at that value, which adds no guard."""
    expr = sympy.sympify(size if isinstance(size, int) else size.node.expr)
    return int(expr.subs(dict.fromkeys(expr.free_symbols, value)))


def require_at_most(size: Any, limit: Any) -> None:
    """Checks that a data-dependent size lies from 0 to `limit`, which tells tracing its bounds."""
    torch._check(size >= 0)
    torch._check(size <= limit)
    if (largest := upper_bound(limit)) is not None:
        torch._check(size <= largest)


def assume_at_most(size: Any, limit: int | None) -> None:
    """Records a bound that holds for a data-dependent size, without adding a check to the graph."""
    if limit is not None and isinstance(size, torch.SymInt):
        node: Any = size.node
        if node.expr.is_Symbol and node.shape_env.is_unbacked_symint(node.expr):
            known = node.shape_env.var_to_range[node.expr]
            node.shape_env.var_to_range[node.expr] = ValueRanges(
                min(known.lower, limit), min(known.upper, limit)
            )


def bound_by_input(node: torch.fx.Node) -> None:
    """Records that a selection, such as `unique`, is no longer than what it selects from."""
    name = getattr(getattr(node.target, "_schema", None), "name", "").removeprefix("aten::")
    if name not in _SELECTIONS:
        return
    source = node.all_input_nodes[0].meta["val"]
    for result in pytree.tree_leaves(node.meta["val"]):
        limits = (
            source.shape
            if name in _SELECTIONS[:3] and result.dim() == source.dim()
            else [source.numel()] * result.dim()
        )
        for length, limit in zip(result.shape, limits, strict=True):
            if length is not limit and str(length) not in map(str, source.shape):
                assume_at_most(length, upper_bound(limit))
