"""Walks one method's FX graph, and folds or lowers each of its nodes."""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from torch_artifacts.tensors import DTYPES
from torch_exporter.errors import ExportError
from torch_exporter.lowering.provenance import origin_of
from torch_exporter.lowering.strides import reads_hidden_strides
from torch_kernels.errors import Unsupported
from torch_kernels.ir import Expr, Method, Result, Size, Value
from torch_kernels.ir.sizes import is_static, try_int
from torch_kernels.ops.registry import aten, lower_operator
from torch_kernels.ops.views import reshape

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SCATTERS = (
    aten.diagonal_scatter.default,
    aten.index_put.default,
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter_add.default,
    aten.scatter_reduce.two,
    aten.select_scatter.default,
    aten.slice_scatter.default,
)


def size_of(length: Any) -> Size:
    return try_int(length.node.expr) if isinstance(length, _SYMBOLIC) else length


def result_of(example: torch.Tensor) -> Result:
    return Result(tuple(map(size_of, example.shape)), example.dtype)


def translate(method: Method, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Adds the graph's kernels to the method, and returns the graph's results."""
    known: dict[Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True)
    )
    for node in module.graph.nodes:
        if node.op == "get_attr":
            known[node] = getattr(module, node.target)
        elif node.op == "call_function":
            if node.target in _SCATTERS:
                _read_old_state_now(method, node, known)
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            try:
                known[node] = _lower_node(method, node, args, dict(kwargs))
            except Unsupported as error:
                origin = origin_of(node)
                detail = f" {error}" if str(error) else ""
                raise ExportError(
                    f"TVM lacks the operator {origin.operator}{detail}{origin.place}.\n"
                    "Write that part of the model with other operators, or use another back end."
                ) from None
            if len(node.users) > 1 and isinstance(known[node], Value):
                method.reusable(known[node])
    results: Any = torch.fx.map_arg(module.graph.output_node().args[0], known.__getitem__)
    return list(results)


def _read_old_state_now(method: Method, scatter: Any, known: dict[Node, Any]) -> None:
    """Stores the small values that would read the scatter's operand later, if that is state.

    Otherwise they would need its old elements, and it could not be updated in place.
    """
    state = known[scatter.args[0]].buffer
    if state not in method.state:
        return
    readers: set[Node] = set()

    def stored(value: Value) -> Value:
        if value.buffer not in (None, state) or method.ranges.largest(value.numel) >= state.length:
            return value
        # A view gets a new Value, since views of it take their addresses from the old one.
        return (
            method.copy(value, method.order(value)) if value.buffer else method.materialize(value)
        )

    for node, result in known.items():
        buffers = [each.buffer for each in pytree.tree_leaves(result) if isinstance(each, Value)]
        if state in buffers or (None in buffers and not readers.isdisjoint(node.all_input_nodes)):
            readers.add(node)
            if any(user >= scatter for user in node.users):
                known[node] = pytree.tree_map_only(Value, stored, result)


def _lower_node(method: Method, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    target: Any = node.target
    example = node.meta.get("val")
    examples = pytree.tree_leaves(example)
    leaves = pytree.tree_leaves((args, kwargs))
    values = [each for each in leaves if isinstance(each, Value)]
    if isinstance(example, (*_SYMBOLIC, int, float)):
        return _require_shape_only(method, size_of(example))
    if target is operator.getitem:
        return args[0][args[1]]
    if target is torch.ops.higher_order.cond:
        return _lower_cond(method, *args)
    for each in (each for each in examples if isinstance(each, torch.Tensor)):
        if each.dtype not in DTYPES.values():
            raise Unsupported(f"on {each.dtype}")
        for length in each.shape:
            _require_shape_only(method, size_of(length))
    if reads_hidden_strides(node):
        raise Unsupported("on a tensor that is not whole and contiguous")
    # In a branch that is never taken, an index may be out of range.
    may_fail = method.branch and any(not each.dtype.is_floating_point for each in values)
    if not may_fail and _can_fold(node, values, leaves):
        return method.precompute(target, *args, **kwargs)

    method.location = origin_of(node).place
    out = result_of(examples[0]) if isinstance(examples[0], torch.Tensor) else None
    results = lower_operator(method, target, out, args, kwargs)
    if out is None:
        return None
    if isinstance(results, Value):
        return _checked_against_trace(method, results, examples[0])
    return [_checked_against_trace(method, *pair) for pair in zip(results, examples, strict=True)]


def _require_shape_only(method: Method, size: Any) -> Any:
    """Returns a size or number. Raises Unsupported if it depends on more than the dims."""
    if isinstance(size, sympy.Basic) and not size.free_symbols <= method.ranges.symbols.keys():
        raise Unsupported("whose result is a size or number that depends on a tensor's values")
    return bool(size) if size is sympy.true or size is sympy.false else size


def _checked_against_trace(method: Method, value: Value, example: torch.Tensor) -> Value:
    """Asserts the traced shape and dtype, so that a lowering's bug cannot give wrong numbers."""
    out = result_of(example)
    for size in (method.ranges.typical, method.ranges.largest):
        assert list(map(size, value.shape)) == list(map(size, out.shape)), (value.shape, out)
    assert value.dtype is out.dtype, (value.dtype, out)
    return value


def _can_fold(node: Node, values: Sequence[Value], leaves: Sequence[Any]) -> bool:
    """Returns whether the node can run at link time, without making the weights file larger."""
    example = node.meta.get("val")
    return (
        isinstance(example, torch.Tensor)
        and isinstance(node.target, torch._ops.OpOverload)
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and node.target.namespace in ("aten", "prims")
        and bool(values)
        and all(each.is_weight for each in values)
        and not any(isinstance(each, sympy.Basic) for each in leaves)
        and is_static(*result_of(example).shape)
        and example.numel() <= sum(each.numel for each in values)
    )


def _lower_cond(method: Method, test: Any, first: Any, second: Any, operands: Any) -> list[Value]:
    """Lowers torch.cond. Both branches run, but only the taken one can fail a check."""
    pytree.tree_map_only(Value, method.reusable, (test, operands))
    types, outer = [torch.bool], method.branch
    test = method.materialize(method.map(lambda x: x, [test], torch.bool, inputs_as=types))
    test = reshape(method, test, ())
    results = []
    otherwise = method.map(Expr.__invert__, [test], torch.bool)
    for branch, taken in ((first, test), (second, otherwise)):
        method.branch = method.map(Expr.__and__, [taken, outer or True], torch.bool)
        results.append(translate(method, branch, operands))
    method.branch = outer
    return [
        method.map(Expr.select, [test, x, y], x.dtype, inputs_as=[torch.bool, x.dtype, x.dtype])
        for x, y in zip(*results, strict=True)
    ]
