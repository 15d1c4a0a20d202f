"""Finds grouped-query attention that is written by repeating the heads of keys and values.

transformers' `repeat_kv` and `repeat_interleave` both do that, and would copy a whole KV cache.
"""

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
# These keep the elements in their order, as long as they keep all of them.
_RESHAPES = (
    aten._unsafe_view.default,
    aten.alias.default,
    aten.clone.default,
    aten.slice.Tensor,
    aten.unsqueeze.default,
    aten.view.default,
)


def before_repeating(repeated: Node) -> Node | None:
    """Returns x, if `repeated` is x[:, :, None].expand(-1, -1, n, -1, -1).flatten(1, 2)."""
    expanded = _reshaped_from(repeated)[-1]
    if expanded.target is not aten.expand.default or len(_shape(expanded)) != 5:
        return None
    batch, heads, group, *rest = _shape(expanded)
    source = expanded.all_input_nodes[0]
    if not (
        isinstance(heads * group, int)
        and _same(_shape(repeated), [batch, heads * group, *rest])
        and _same(_shape(source), [batch, heads, 1, *rest])
    ):
        return None
    return next(
        (x for x in _reshaped_from(source) if _same(_shape(x), [batch, heads, *rest])), None
    )


def _reshaped_from(node: Node) -> list[Node]:
    """Returns the node, and those before it that hold the same elements in the same order."""
    chain = [node]
    while chain[-1].target in _RESHAPES:
        source = chain[-1].all_input_nodes[0]
        if not _same([math.prod(_shape(source))], [math.prod(_shape(node))]):
            break
        chain.append(source)
    return chain


def _shape(node: Node) -> list[Any]:
    return list(node.meta["val"].shape)


def _same(first: list[Any], second: list[Any]) -> bool:
    return statically_known_true(sym_eq(first, second))
