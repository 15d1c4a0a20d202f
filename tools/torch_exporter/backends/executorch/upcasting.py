"""Computes float16 and bfloat16 operators in float32.

In a half dtype, XNNPACK loses NaN and the portable kernels round each term of a sum.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_exporter.capture.graph import Graph
from torch_exporter.lowering.constants import constant_folding

_aten = torch.ops.aten
_HALF_DTYPES = (torch.bfloat16, torch.float16)
# These neither compute nor round, and so run on a half dtype directly.
_LOOKUPS = (_aten.embedding.default, _aten.sym_size.int, _aten.view.dtype)


def _upcast(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF_DTYPES else value


def to_traced_dtype(value: Any, node: Any) -> Any:
    """Casts an upcast value back to the dtype that it has in eager PyTorch."""
    dtype = node.meta["val"].dtype if isinstance(value, torch.Tensor) else None
    return value.to(dtype) if dtype in _HALF_DTYPES and value.dtype is not dtype else value


def _keeping_half_limits(node: Any, args: Any) -> Any:
    """Returns arguments with which nan_to_num and comparisons behave as in the half dtype."""
    operands = (each.meta.get("val") for each in node.all_input_nodes)
    dtypes = {each.dtype for each in operands if isinstance(each, torch.Tensor)}
    result = getattr(node.meta.get("val"), "dtype", None)
    if len(dtypes) != 1 or (half := dtypes.pop()) not in _HALF_DTYPES:
        return args
    if node.target is _aten.nan_to_num.default:
        defaults = args[0], None, torch.finfo(half).max, torch.finfo(half).min
        return tuple(y if x is None else x for x, y in itertools.zip_longest(args, defaults))
    if result is not torch.bool:
        return args

    # A comparison sees rounded values: 0.1 equals its float16, and 1e5 is infinite.
    def rounded(value: Any, argument: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return to_traced_dtype(value, argument)
        with constant_folding():
            return torch.tensor(value).to(half).item() if type(value) in (float, int) else value

    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tuple(map(rounded, args, node.args)) if is_pointwise else args


def upcast_arguments(node: Any, target: Any, args: Any, kwargs: Any) -> Any:
    """Returns the args and kwargs with which `target` computes the node in float32."""
    if target is _aten.view.dtype:
        args = to_traced_dtype(args[0], node.args[0]), args[1]
    args = _keeping_half_limits(node, args)
    if target in (*_LOOKUPS, _aten._to_copy.default):  # A cast to a half dtype must still round.
        return args, kwargs
    return pytree.tree_map(_upcast, (args, kwargs))


def upcast_weights(graph: Graph, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights, in float32 if an operator computes on them, as XNNPACK needs."""
    uses = graph.uses_of_constants()
    computed_on = {x for x in uses if any(user.target not in _LOOKUPS for _, user in uses[x])}
    return {name: _upcast(each) if name in computed_on else each for name, each in weights.items()}
