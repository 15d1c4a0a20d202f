"""Walks one method's FX graph, and folds or lowers each of its nodes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

from torch_artifacts.signature import Dim
from torch_artifacts.tensors import DTYPES
from torch_exporter.backends.tvm import grouped_queries
from torch_exporter.lowering.provenance import origin_of
from torch_exporter.lowering.strides import reads_hidden_strides
from torch_kernels.errors import Unsupported
from torch_kernels.ir import Expr, Method, Result, Size, Value, control_flow
from torch_kernels.ir.control_flow import define_symbol
from torch_kernels.ir.sizes import UNBOUNDED, is_static, try_int
from torch_kernels.ops.creation import full
from torch_kernels.ops.registry import aten, lower_operator
from torch_kernels.ops.scans import nonzero
from torch_kernels.ops.views import reshape, slice_length

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_TYPICAL_COUNT = 32  # What heuristics assume of a size that depends on values.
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
            if node.target is aten.scaled_dot_product_attention.default:
                for each in node.all_input_nodes:
                    if source := grouped_queries.before_repeating(each):
                        known[each].repeats_heads_of = known[source]
            try:
                known[node] = _lower_node(method, node, args, dict(kwargs))
            except Exception as error:
                # After one blocker the values are made up, and may fail for that reason alone.
                if isinstance(error, Unsupported):
                    method.blockers.append(origin_of(node).blocker(str(error)))
                elif not method.blockers:
                    raise
                known[node] = pytree.tree_map(
                    functools.partial(_made_up, method), node.meta.get("val")
                )
            if len(node.users) > 1 and isinstance(known[node], Value):
                method.reusable(known[node])
    return pytree.tree_leaves(torch.fx.map_arg(module.graph.output_node().args, known.__getitem__))


def _made_up(method: Method, example: Any) -> Any:
    """Returns a value like the example, so that translating can go on and find every blocker."""
    for size in example.shape if isinstance(example, torch.Tensor) else [example]:
        if isinstance(size, _SYMBOLIC):
            method.ranges.symbols |= {
                x: _range_of(size, x) for x in _undefined(method, size_of(size))
            }
    if not isinstance(example, torch.Tensor):
        return size_of(example)
    return Value.allocate(example.dtype, result_of(example).shape)


def _read_old_state_now(method: Method, scatter: Any, known: dict[Node, Any]) -> None:
    """Stores the small values that would read the scatter's operand later, if that is state.

    Otherwise they would need its old elements, and it could not be updated in place.
    """
    state = known[scatter.args[0]].buffer
    if state not in method.state:
        return
    readers: set[Node] = set()

    def stored(value: Value) -> Value:
        largest = method.ranges.largest
        if value.buffer not in (None, state) or largest(value.numel) >= largest(state.length):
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
    method.location, method.submodule = origin_of(node).place, origin_of(node).submodule
    if target is operator.getitem:
        return args[0][args[1]]
    if target is aten._local_scalar_dense.default:
        return _define(method, example, reshape(method, method.readable(args[0]), ()))
    if target is aten.sym_storage_offset.default and _undefined(method, size_of(example)):
        # Tracing names the offset of a slice that starts at a value, only to check its sign.
        return _define(method, example, full(method, Result((), torch.int64), 0))
    if isinstance(example, (*_SYMBOLIC, int, float)):
        return _require_defined(method, size_of(example))
    if isinstance(target, torch._ops.HigherOrderOperator):
        # A subgraph must not change how a value that lives outside of it is stored.
        args = pytree.tree_map_only(Value, method.materialize, args)
    if target is torch.ops.higher_order.cond:
        return _lower_cond(method, examples, *args)
    if target is torch.ops.higher_order.while_loop:
        test, body = (functools.partial(_subgraph, method, each, args[3]) for each in args[:2])
        return control_flow.loop(method, test, body, args[2])
    if target is aten.nonzero.default:
        return nonzero(method, args[0], functools.partial(_define, method, examples[0].shape[0]))
    if target is aten.slice.Tensor and _undefined(method, *result_of(examples[0]).shape):
        count = full(method, Result((), torch.int64), slice_length(method, *args))
        _define(method, examples[0].shape[args[1] if args[1:] else 0], count)
    for each in (each for each in examples if isinstance(each, torch.Tensor)):
        if each.dtype not in DTYPES.values():
            raise Unsupported(f"on {each.dtype}")
        for length in each.shape:
            _require_defined(method, size_of(length))
    if reads_hidden_strides(node):
        raise Unsupported("on a tensor that is not whole and contiguous")
    # In a branch that is never taken, an index may be out of range.
    may_fail = method.is_in_branch and any(not each.dtype.is_floating_point for each in values)
    if not may_fail and _can_fold(node, values, leaves):
        return method.precompute(target, *args, **kwargs)

    out = result_of(examples[0]) if examples and isinstance(examples[0], torch.Tensor) else None
    results = lower_operator(method, target, out, args, kwargs)
    if out is None:
        return None
    if isinstance(results, Value):
        return _checked_against_trace(method, results, examples[0])
    return [_checked_against_trace(method, *pair) for pair in zip(results, examples, strict=True)]


def _undefined(method: Method, *sizes: Any) -> set[sympy.Symbol]:
    symbols = {x for size in sizes if isinstance(size, sympy.Basic) for x in size.free_symbols}
    return symbols - method.ranges.symbols.keys()


def _require_defined(method: Method, size: Any) -> Any:
    if _undefined(method, size):
        raise Unsupported("whose result is a size or number that depends on a tensor's values")
    return bool(size) if size is sympy.true or size is sympy.false else size


def _range_of(traced: Any, symbol: sympy.Symbol) -> Dim:
    """Returns what tracing knows of a data-dependent symbol. Its typical value is only a guess."""
    known = traced.node.shape_env.var_to_range[symbol]
    low, high = int(max(known.lower, -UNBOUNDED)), int(min(known.upper, UNBOUNDED))
    low = 0 if low == 2 else low  # That is what tracing assumes of a dim, which may be 1.
    return Dim(low, min(max(_TYPICAL_COUNT, low), high), high)


def _define(method: Method, traced: Any, value: Value) -> Size:
    """Returns the traced number, which from here on has the value of this 0-d tensor."""
    size = size_of(traced)
    if undefined := _undefined(method, size):
        (symbol,) = undefined
        # A bool is traced as `symbol == 1`.
        if size == symbol or isinstance(traced, torch.SymBool):
            define_symbol(method, symbol, _range_of(traced, symbol), value)
            return size
        # Tracing may have learned that it is a multiple of a new symbol, as for a reshape.
        offset, scale = size.subs(symbol, 0), size.coeff(symbol)
        solved = method.map(lambda x, a, b: (x - a) / b, [value, offset, scale], torch.int64)
        define_symbol(method, symbol, _range_of(traced, symbol), solved)
    # Tracing has replaced it by what it must equal, and so has dropped its own check of that.
    is_equal = method.map(Expr.equals, [value, size], torch.bool, inputs_as=[value.dtype] * 2)
    method.require(is_equal, "a size that depends on values differs from what the model needs")
    return size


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
        and example.numel() <= sum(each.numel * (1 + each.dtype.is_complex) for each in values)
    )


def _subgraph(method: Method, module: Any, operands: Sequence[Any], *carried: Value) -> list[Value]:
    """Lowers a branch or a part of a loop, and returns each of its results as a tensor."""
    results = translate(method, module, [*carried, *operands])
    examples = [
        getattr(x, "meta", {"val": x})["val"]
        for x in pytree.tree_leaves(module.graph.output_node().args)
    ]
    dtypes = (torch.bool if isinstance(x, bool | torch.SymBool) else torch.int64 for x in examples)
    return [
        x if isinstance(x, Value) else full(method, Result((), dtype), x)
        for x, dtype in zip(results, dtypes, strict=True)
    ]


def _lower_cond(method: Method, examples: Sequence[Any], test: Any, *rest: Any) -> list[Any]:
    """Lowers torch.cond. Each branch also returns the lengths in which the two may differ."""
    *branches, operands = rest
    shapes = [each.shape if isinstance(each, torch.Tensor) else () for each in examples]
    unknown = [
        (n, axis)
        for n, shape in enumerate(shapes)
        for axis in range(len(shape))
        if _undefined(method, size_of(shape[axis]))
    ]

    def branch(module: Any) -> list[Value]:
        results = _subgraph(method, module, operands)
        return results + [
            full(method, Result((), torch.int64), results[n].shape[axis]) for n, axis in unknown
        ]

    test = test if isinstance(test, Value) else full(method, Result((), torch.bool), test)
    buffers = control_flow.choose(
        method, test, *(functools.partial(branch, each) for each in branches)
    )
    for (n, axis), length in zip(unknown, buffers[len(examples) :], strict=True):
        _define(method, shapes[n][axis], Value.in_buffer(length, ()))
    results = []
    for example, shape, buffer in zip(examples, shapes, buffers, strict=False):
        value = Value.in_buffer(buffer, list(map(size_of, shape)))
        buffer.length = value.numel
        results.append(
            value if isinstance(example, torch.Tensor) else _define(method, example, value)
        )
    return results
