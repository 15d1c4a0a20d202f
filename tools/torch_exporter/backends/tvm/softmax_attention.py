"""Finds attention over a KV cache that is written as softmax(queries @ keys.T) @ values.

It becomes scaled_dot_product_attention, whose kernel reads only the filled part of the cache.
"""

import math
import string
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.capture.graph import Graph
from torch_exporter.lowering.state_writes import erase_if_unused

aten = torch.ops.aten
_MATMULS = (aten.bmm.default, aten.matmul.default, aten.mm.default)
_CASTS = (aten._to_copy.default, aten.clone.default, aten.type_as.default)
_HIDDEN = -1e8  # A score this low gets a weight of exactly 0 beside any real one.


def fuse(graph: Graph) -> None:
    state = {name for method in graph.methods.values() for name in method.writes}
    for method in graph.methods.values():
        nodes = method.program.graph
        placeholders = zip(method.reads, nodes.find_nodes(op="placeholder"), strict=False)
        caches = {node for name, node in placeholders if name in state}
        for node in list(nodes.nodes) if caches else ():
            arguments = _match(node)
            if arguments and all(_first_ancestor(each) in caches for each in arguments[1:3]):
                with nodes.inserting_before(node):
                    fused = nodes.call_function(_attend, arguments)
                fused.meta = dict(node.meta)
                node.replace_all_uses_with(fused)
                erase_if_unused(node)


def _match(node: Node) -> tuple[Any, ...] | None:
    """Returns the arguments of `_attend` that give the node's result, if there are any."""
    if not (second := _matmul(node)) or second[2]:
        return None
    softmax, values = _before_casts(second[0]), second[1]
    if softmax.target is not aten.softmax.int or len(softmax.users) > 1:
        return None
    scores, axis = _before_casts(softmax.args[0]), softmax.args[1]
    scale, masks = 1.0, list[tuple[Any, ...]]()
    while not (first := _matmul(scores)):
        if not (step := _step(scores)) or (scale != 1 and isinstance(step[1], tuple)):
            return None
        scores = _before_casts(step[0])
        if isinstance(step[1], tuple):
            masks.insert(0, step[1])
        else:
            scale *= step[1]
    queries, keys, is_transposed = first
    examples = [each.meta["val"] for each in (queries, keys, values, scores, softmax, node)]
    rank = examples[0].dim()
    is_plain = all(x.dim() == rank and x.dtype is torch.float32 for x in examples)
    # Neither the masks nor the keys may broadcast the queries.
    has_same_rows = len({str(x.shape[:-1]) for x in (examples[0], *examples[3:])}) == 1
    if not (is_plain and has_same_rows and 2 <= rank <= 4 and axis in (-1, rank - 1)):
        return None
    if str(examples[3].shape) != str(examples[4].shape) or not is_transposed:
        return None
    return queries, keys, values, scale, masks


def _matmul(node: Any) -> tuple[Node, Node, bool] | None:
    """Returns a matmul's operands, and whether it transposes the second one."""
    if node.target in _MATMULS:
        left, right = node.args
        return (left, right.args[0], True) if _swaps_last_axes(right) else (left, right, False)
    if node.target is aten.einsum.default and len(node.args[1]) == 2:
        equation = node.args[0].replace(" ", "")
        letters = dict.fromkeys(filter(str.isalpha, equation))
        equation = equation.translate(
            dict(zip(map(ord, letters), string.ascii_lowercase, strict=False))
        )
        if equation in ("abcd,abed->abce", "abcd,abde->abce"):
            return node.args[1][0], node.args[1][1], "abed" in equation
    return None


def _swaps_last_axes(node: Any) -> bool:
    if node.target not in (aten.permute.default, aten.t.default, aten.transpose.int):
        return False
    probe = torch.empty(list(range(2, node.meta["val"].dim() + 2)), device="meta")
    return probe.dim() > 1 and node.target(probe, *node.args[1:]).shape == probe.mT.shape


def _step(node: Any) -> tuple[Any, Any] | None:
    """Returns the scores that a node changes, with its factor or its (mask, fill, keeps)."""
    if node.op != "call_function" or node.kwargs or len(node.args) < 2:
        return None
    first, second = node.args[:2]
    third = node.args[2] if len(node.args) > 2 else None
    is_fill = isinstance(third, int | float) and third <= _HIDDEN
    is_factor = isinstance(second, int | float) and second != 0
    if node.target in (aten.mul.Tensor, aten.div.Tensor) and is_factor:
        return first, second if node.target is aten.mul.Tensor else 1 / second
    if node.target is aten.add.Tensor and isinstance(second, Node):
        is_mask = isinstance(second.meta["val"], torch.Tensor)
        return (first, (second, None, None)) if is_mask and isinstance(first, Node) else None
    if node.target is aten.masked_fill.Scalar and is_fill:
        return first, (second, third, False)
    if node.target is aten.where.ScalarOther and is_fill:
        return second, (first, third, True)
    return None


def _before_casts(node: Any) -> Any:
    """Skips the casts that change nothing."""
    while node.target in _CASTS and node.args[0].meta["val"].dtype is node.meta["val"].dtype:
        node = node.args[0]
    return node


def _first_ancestor(node: Any) -> Any:
    while node.args and isinstance(node.args[0], Node):
        node = node.args[0]
    return node


def _attend(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, masks: Any
) -> torch.Tensor:
    """A mask with no `fill` is added. Any other puts that score where it differs from `keeps`."""
    bias, missing = None, (None,) * (4 - queries.dim())
    for mask, fill, keeps in masks:
        if fill is None:
            bias = mask.float() if bias is None else bias + mask
        else:
            # Unlike `fill`, the lowest float absorbs every score that is added to it.
            hidden = fill if fill == -math.inf else torch.finfo(torch.float32).min
            bias = torch.where(mask if keeps else ~mask, 0.0 if bias is None else bias, hidden)
    bias = None if bias is None else torch.atleast_2d(bias)
    operands = [each[missing] if missing else each for each in (queries, keys, values)]
    result: torch.Tensor = aten.scaled_dot_product_attention(*operands, bias, scale=scale)
    result = result.reshape(result.shape[len(missing) :]).contiguous()
    if bias is None:
        return result
    # Softmax gives NaN for a query that sees no key, where that operator gives zeros.
    return torch.where((bias == -math.inf).all(-1, keepdim=True), math.nan, result)
