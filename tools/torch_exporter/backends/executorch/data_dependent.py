"""Gives each size that depends on values an upper bound, and keeps the model's own checks.

ExecuTorch plans memory for the largest sizes. It traces the graph again in most passes, which
forgets what `torch._check` has said, and it drops all assertions.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from executorch.exir import lowered_backend_module, tensor
from executorch.exir.dialects._ops import ops
from executorch.exir.pass_base import ExportPass, ProxyValue
from executorch.exir.passes import replace_view_copy_with_view_pass
from executorch.exir.passes.remove_graph_asserts_pass import RemoveGraphAssertsPass
from executorch.exir.passes.sym_shape_eval_pass import ConstraintBasedSymShapeEvalPass
from executorch.exir.tensor import TensorSpec, dim_order_from_stride
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.passes.infra.pass_base import PassResult
from torch.fx.passes.tools_common import legalize_graph

from torch_exporter.capture import bounds
from torch_exporter.capture.graph import all_nodes

_aten = torch.ops.aten
_DEFAULT_BOUND = 2**16  # For a number that is used as a size, where the model states none.
_KEY = "upper_bound"
_COMPARISONS = (
    operator.eq,
    operator.ge,
    operator.gt,
    operator.le,
    operator.lt,
    torch.sym_not,
    torch.sym_ite,
)


def remember_bounds(module: GraphModule) -> None:
    """Notes the bound of each `item` in metadata, which later passes keep."""
    for node in all_nodes(module):
        if node.target is _aten._local_scalar_dense.default and isinstance(
            node.meta["val"], torch.SymInt
        ):
            node.meta["custom"] = {
                **node.meta.get("custom", {}),
                _KEY: bounds.upper_bound(node.meta["val"]),
            }
        elif node.target is _aten._assert_scalar.default:
            test: Any = node.args[0]
            if (
                not isinstance(test, Node)
                or test.target not in _COMPARISONS
                or not free_unbacked_symbols(test.meta["val"])
            ):
                node.graph.erase_node(node)
        elif node.target in (
            _aten.sym_constrain_range_for_size.default,
            _aten._assert_tensor_metadata.default,
        ):
            node.graph.erase_node(node)
    for each in module.modules():
        assert isinstance(each, GraphModule)
        each.graph.eliminate_dead_code()
        each.recompile()


@contextlib.contextmanager
def patched_passes() -> Iterator[None]:
    """Leaves the assertions for `BoundSizesAndCheck`, and lets a subgraph's operands be resized."""
    retrace = ExportPass.call_submodule

    def call_submodule(self: Any, module: GraphModule, inputs: Any) -> Any:
        if not any(isinstance(each, ProxyValue) for each in inputs):
            return retrace(self, module, inputs)
        # These private steps insist on the old symbols, but each trace names such sizes anew.
        with mock.patch.object(self, "_validate_symbolic_input_snapshots"):
            return super(ExportPass, self).call_submodule(module, inputs)

    with (
        mock.patch.object(RemoveGraphAssertsPass, "call", lambda _, x: PassResult(x, False)),
        mock.patch.object(ExportPass, "call_submodule", call_submodule),
        mock.patch.object(lowered_backend_module, "legalize_graph", _sorted_with_output_last),
        mock.patch.object(tensor, "dim_order_from_stride", _dim_order),
        mock.patch.object(replace_view_copy_with_view_pass, "dim_order_from_stride", _dim_order),
    ):
        yield


def _sorted_with_output_last(module: GraphModule) -> None:
    """The sort after partitioning may put an assertion behind the output, which needs none."""
    legalize_graph(module)
    if (last := next(reversed(module.graph.nodes))).op != "output":
        last.append(module.graph.find_nodes(op="output")[0])


def _dim_order(strides: Sequence[Any]) -> Any:
    """Orders the axes as at large sizes. ExecuTorch cannot compare strides that may be 0."""
    if free_unbacked_symbols(list(strides)):
        return dim_order_from_stride([bounds.with_symbols_at(x, _DEFAULT_BOUND) for x in strides])
    # The example's order still holds if an axis shrinks to 1.
    return dim_order_from_stride([x if isinstance(x, int) else x.node.hint for x in strides])


def _position(given: Any, length: Any) -> Any:
    """Returns a slice's start or end as a position from 0 to the length."""
    given = given + length * torch.sym_min(torch.sym_max(-given, 0), 1)
    return torch.sym_min(torch.sym_max(given, 0), length)


def _slice(
    _node: Node, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    """Gathers the slice, since tracing `slice_copy` would compare its ends with the length."""
    length = x.shape[dim]
    if not free_unbacked_symbols([each for each in (length, start, end) if each is not None]):
        return NotImplemented
    is_open = end is None or (isinstance(end, int) and end == sys.maxsize)
    start = 0 if start is None else _position(start, length)
    end = length if is_open else _position(end, length)
    count = (torch.sym_max(end - start, 0) + step - 1) // step
    return x.index_select(dim, torch.arange(count) * step + start)


def _select(_node: Node, x: torch.Tensor, dim: int, index: Any) -> Any:
    if not free_unbacked_symbols([x.shape[dim], index]):
        return NotImplemented
    position, length = torch.full([1], index), x.shape[dim]
    position = torch.where(
        position < -length, length, torch.where(position < 0, position + length, position)
    )
    return x.index_select(dim, position).squeeze(dim)


REWRITES: dict[Any, Any] = {_aten.select.int: _select, _aten.slice.Tensor: _slice}


class BoundSizesAndCheck(ConstraintBasedSymShapeEvalPass):  # type: ignore[misc]
    """Runs after the last pass that traces again or removes unused nodes."""

    def call(self, module: GraphModule) -> Any:
        for node in all_nodes(module):
            if node.target is _aten._local_scalar_dense.default:
                limit = node.meta.get("custom", {}).get(_KEY)
                bounds.assume_at_most(node.meta["val"], _DEFAULT_BOUND if limit is None else limit)
            elif node.target in (_aten._assert_async.msg, _aten._assert_scalar.default):
                _as_division(node)
            else:
                bounds.bound_by_input(node)
        return super().call(module)


def _as_division(assertion: Any) -> None:
    """Replaces an assertion by an integer division, which fails the call if its truth is 0."""
    graph, edge = assertion.graph, ops.edge.aten

    def add(target: Any, *args: Any, **kwargs: Any) -> Node:
        with graph.inserting_before(assertion):
            node: Node = graph.call_function(target, args, kwargs)
        shape = assertion.args[0].meta["val"].shape if is_tensor else ()
        with torch._subclasses.FakeTensorMode():
            value = torch.empty([1] * len(shape), dtype=torch.int32)
        node.meta = {"val": value, "tensor_meta": None, "spec": TensorSpec.from_tensor(value)}
        return node

    if is_tensor := assertion.target is _aten._assert_async.msg:
        truth = add(edge._to_copy.default, assertion.args[0], dtype=torch.int32)
    else:
        truth = add(edge.scalar_tensor.default, assertion.args[0], dtype=torch.int32)
    add(edge.floor_divide.default, truth, truth)
    graph.erase_node(assertion)
