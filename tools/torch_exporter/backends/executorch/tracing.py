"""Traces a method for ExecuTorch, with every intermediate tensor row-major, and in no half dtype.

Most portable kernels reject channels_last, or a mix of layouts. XNNPACK picks its own anyway.
In float16 or bfloat16, XNNPACK loses NaN and the portable kernels round each term of a sum.
"""

import itertools
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_exporter.backends.executorch import attention
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import ExportError
from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.rewriting import Rewrite, RewritingInterpreter
from torch_exporter.lowering.state_writes import scatter_rows
from torch_exporter.lowering.strides import reads_hidden_strides

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)
_HALF_DTYPES = (torch.bfloat16, torch.float16)
# These neither compute nor round, and so run on a half dtype directly.
_LOOKUPS = (
    _aten.embedding.default,
    _aten.gather.default,
    _aten.index.Tensor,
    _aten.index_select.default,
    _aten.sym_size.int,
    _aten.view.dtype,
)


class _RowMajor(RewritingInterpreter):
    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().placeholder(target, args, kwargs)
        return value.contiguous() if isinstance(value, torch.Tensor) else value

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        results = zip(pytree.tree_leaves(args), pytree.tree_leaves(self._node.args), strict=True)
        # Tracing takes a permuted tensor to be channels_last, but here it is a row-major copy.
        values = [_to_traced_dtype(*each) for each in results]
        # A subgraph must not return one of its operands.
        copy = (
            partial(_aten.clone, memory_format=torch.contiguous_format)
            if self.is_branch
            else torch.Tensor.contiguous
        )
        return pytree.tree_map_only(torch.Tensor, copy, values)

    def run_node(self, node: torch.fx.Node) -> Any:
        if reads_hidden_strides(node):
            raise ExportError("ExecuTorch runs as_strided only on a whole, contiguous tensor.")
        return super().run_node(node)

    def with_traced_layout(self, result: torch.Tensor) -> torch.Tensor:
        return result.contiguous()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _aten._assert_tensor_metadata.default:
            return None
        if target is scatter_rows:  # It keeps the state's dtype, and computes nothing.
            return super().call_function(target, args, kwargs)
        if target is _aten.clone.default:
            # Nothing is changed in place here, and XNNPACK fails to return a value beside its copy.
            target = _aten.contiguous.default
        # A view that was traced for other strides may no longer be one.
        target = _aten.reshape.default if target in _VIEWS else target
        if "memory_format" in kwargs:
            kwargs = {**kwargs, "memory_format": torch.contiguous_format}
        if target is _aten.view.dtype:
            args = _to_traced_dtype(args[0], self._node.args[0]), args[1]
        args = _keeping_half_limits(self._node, args)
        if isinstance(target, torch._ops.HigherOrderOperator):  # Subgraphs return traced dtypes.
            args = pytree.tree_map(_to_traced_dtype, *map(_as_lists, (args, self._node.args)))
        elif target not in (*_LOOKUPS, _aten._to_copy.default):  # A cast to half must still round.
            args, kwargs = pytree.tree_map(_upcast, (args, kwargs))
        return super().call_function(target, args, kwargs)


def interpreter_for(table: Mapping[Any, Rewrite], *, keep_attention: bool = False) -> type:
    """Returns an interpreter for `method_export.module_for` that applies the table's rewrites."""

    class Lowering(_RowMajor):
        def run(self, *args: Any, **kwargs: Any) -> Any:
            # Each mask is converted once in a trace, for all the layers that use it.
            attend = partial(attention.attend, additive=cache(attention.additive_mask))
            for_attention = {attention.OPERATOR: lambda _, *args, **kwargs: attend(*args, **kwargs)}
            self.rewrites = table if keep_attention else {**table, **for_attention}
            return super().run(*args, **kwargs)

    return Lowering


def upcast_weights(graph: Graph, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the weights, in float32 if an operator computes on them, as XNNPACK needs."""
    uses = graph.uses_of_constants()
    computed_on = {x for x in uses if any(user.target not in _LOOKUPS for _, user in uses[x])}
    return {name: _upcast(each) if name in computed_on else each for name, each in weights.items()}


def _as_lists(arguments: Any) -> list[Any]:
    return [list(each) if isinstance(each, tuple | list) else each for each in arguments]


def _upcast(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALF_DTYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF_DTYPES else value


def _to_traced_dtype(value: Any, node: Any) -> Any:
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
            return _to_traced_dtype(value, argument)
        with constant_folding():
            return torch.tensor(value).to(half).item() if type(value) in (float, int) else value

    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tuple(map(rounded, args, node.args)) if is_pointwise else args
