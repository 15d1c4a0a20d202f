"""Turns one method of the graph into kernels."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.utils import _pytree as pytree

import torch_exporter.backends.tvm.operators  # noqa: F401 - fills the registry
from torch_artifacts.signature import DTYPES
from torch_exporter.backends.tvm.codegen.elements import Element
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Size, is_fixed, plain
from torch_exporter.backends.tvm.codegen.values import Value
from torch_exporter.backends.tvm.operators.registry import Result, Unsupported, lowering_of
from torch_exporter.backends.tvm.operators.views import reshape
from torch_exporter.backends.tvm.recipe import Step
from torch_exporter.backends.tvm.schedules import Task
from torch_exporter.errors import ExportError
from torch_exporter.lowering.origins import origin_of
from torch_exporter.lowering.strides import reads_hidden_strides

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclasses.dataclass(frozen=True)
class Described:
    """Stands for a tensor in a task."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    order: tuple[int, ...]
    is_weight: bool

    def __str__(self) -> str:
        kind = "weight " if self.is_weight else ""
        return f"{kind}{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


def size_of(length: Any) -> Size:
    return plain(length.node.expr) if isinstance(length, _SYMBOLIC) else length


def result_of(example: torch.Tensor) -> Result:
    return Result(tuple(map(size_of, example.shape)), example.dtype)


def translate(method: Method, module: torch.fx.GraphModule, arguments: Sequence[Any]) -> list[Any]:
    """Returns the graph's results."""
    known: dict[Node, Any] = dict(
        zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True)
    )
    for node in module.graph.nodes:
        if node.op == "get_attr":
            known[node] = getattr(module, node.target)
        elif node.op == "call_function":
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            try:
                known[node] = _call(method, node, args, dict(kwargs))
            except Unsupported as error:
                origin = origin_of(node)
                detail = f" {error}" if str(error) else ""
                raise ExportError(
                    f"TVM lacks the operator {origin.operator}{detail}{origin.place}.\n"
                    "Write that part of the model with other operators, or use another back end."
                ) from None
            if len(node.users) > 1 and isinstance(known[node], Value):
                method.cheap(known[node])
    results: Any = torch.fx.map_arg(module.graph.output_node().args[0], known.__getitem__)
    return list(results)


def _call(method: Method, node: Node, args: Any, kwargs: dict[str, Any]) -> Any:
    example = node.meta.get("val")
    examples = pytree.tree_leaves(example)
    values = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, Value)]
    if isinstance(example, (*_SYMBOLIC, int, float)):
        return _known_from_sizes(method, size_of(example))
    if node.target is operator.getitem:
        return args[0][args[1]]
    if node.target is torch.ops.higher_order.cond:
        return _either_branch(method, *args)
    for each in (each for each in examples if isinstance(each, torch.Tensor)):
        if each.dtype not in DTYPES.values():
            raise Unsupported(f"on {each.dtype}")
        for length in each.shape:
            _known_from_sizes(method, size_of(length))
    if reads_hidden_strides(node):
        raise Unsupported("on a tensor that is not whole and contiguous")
    # In a branch that is never taken, an index may be out of range.
    may_fail = method.branch and any(not each.dtype.is_floating_point for each in values)
    if not may_fail and _can_run_when_linking(node, values, pytree.tree_leaves((args, kwargs))):
        return _when_linking(method, node.target, args, kwargs)

    method.place = origin_of(node).place
    out = result_of(examples[0]) if isinstance(examples[0], torch.Tensor) else None
    results = apply(method, node.target, out, args, kwargs)
    if out is None:
        return None
    if isinstance(results, Value):
        return _as_traced(method, results, examples[0])
    return [_as_traced(method, *pair) for pair in zip(results, examples, strict=True)]


def apply(method: Method, target: Any, out: Result | None, args: Any, kwargs: Any) -> Any:
    lowering = lowering_of(target)
    if not lowering:
        raise Unsupported
    if not lowering.is_pointwise:
        pytree.tree_map_only(Value, method.readable, (args, kwargs))

    def describe(value: Value) -> Described:
        return Described(
            value.shape, value.dtype, tuple(method.order(value)), value.step is not None
        )

    method.operator = target.overloadpacket.__name__.strip("_")
    method.scheduler.at_hand = lambda: Task(
        target, out, *pytree.tree_map_only(Value, describe, (args, kwargs))
    )
    return lowering.function(method, out, *args, **kwargs)


def _known_from_sizes(method: Method, size: Any) -> Any:
    if isinstance(size, sympy.Basic) and not size.free_symbols <= method.ranges.symbols.keys():
        raise Unsupported("whose result is a size or number that depends on a tensor's values")
    return (
        bool(size) if size in (sympy.true, sympy.false) and isinstance(size, sympy.Basic) else size
    )


def _as_traced(method: Method, value: Value, example: torch.Tensor) -> Value:
    """A disagreement would be a fault of ours, and must not become a wrong number."""
    out = result_of(example)
    for size in (method.ranges.typical, method.ranges.largest):
        assert list(map(size, value.shape)) == list(map(size, out.shape)), (value.shape, out)
    assert value.dtype is out.dtype, (value.dtype, out)
    return value


def _can_run_when_linking(node: Node, values: Sequence[Value], leaves: Sequence[Any]) -> bool:
    """Unless it would make the file of weights larger."""
    example = node.meta.get("val")
    return (
        isinstance(example, torch.Tensor)
        and isinstance(node.target, torch._ops.OpOverload)
        and torch.Tag.nondeterministic_seeded not in node.target.tags
        and node.target.namespace in ("aten", "prims")
        and bool(values)
        and all(each.step is not None for each in values)
        and not any(isinstance(each, sympy.Basic) for each in leaves)
        and is_fixed(*result_of(example).shape)
        and example.numel() <= sum(each.numel for each in values)
    )


def _when_linking(method: Method, target: Any, args: Any, kwargs: Any) -> Value:
    args, kwargs = pytree.tree_map_only(Value, lambda each: Step(each.step), (args, kwargs))
    return method.weight(method.recipe.apply(target, *args, **kwargs))


def _either_branch(
    method: Method, test: Any, first: Any, second: Any, operands: Any
) -> list[Value]:
    """Both run. Only the checks of the one that is taken count."""
    pytree.tree_map_only(Value, method.cheap, (test, operands))
    types, outer = [torch.bool], method.branch
    test = method.store(method.map(lambda x: x, [test], torch.bool, inputs_as=types))
    test = reshape(method, test, ())
    results = []
    for branch, taken in (
        (first, test),
        (second, method.map(Element.__invert__, [test], torch.bool)),
    ):
        method.branch = method.map(Element.__and__, [taken, outer or True], torch.bool)
        results.append(translate(method, branch, operands))
    method.branch = outer
    return [
        method.map(Element.pick, [test, x, y], x.dtype, inputs_as=[torch.bool, x.dtype, x.dtype])
        for x, y in zip(*results, strict=True)
    ]
