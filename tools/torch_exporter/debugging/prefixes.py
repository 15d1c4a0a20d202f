"""Splits a method's graph into a prefix to compile and a suffix that eager PyTorch runs."""

import dataclasses
import operator
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Node

from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import MethodSignature, Parameter, Signature, TensorSpec, dtype_name
from torch_exporter.capture.graph import Graph, MethodGraph
from torch_exporter.capture.tracing import output_specs
from torch_exporter.lowering import method_export

_aten = torch.ops.aten
VIEWS = (_aten.view.default, _aten._unsafe_view.default)


@dataclasses.dataclass(frozen=True)
class Prefix:
    """Some operators of a method, such as the first few, as a model that a back end can compile."""

    graph: Graph
    signature: Signature
    results: Sequence[Node]  # Its outputs, as nodes of the whole method.
    inputs: Sequence[torch.Tensor] = ()  # Its arguments, if they are not the whole method's.


class PureMethod:
    """A method that takes its state before its inputs, and returns new state before its outputs."""

    def __init__(self, graph: Graph, signature: Signature, name: str) -> None:
        self.name, self._graph, self.dims = name, graph, dict(signature.dims)
        method, inner = signature.methods[name], graph.methods[name]
        self.module = inner.program.graph_module
        self.specs = tuple(method_export.argument_specs(signature, name))
        self.result_names = [*inner.writes, *(spec.name for spec in method.outputs)]
        self.writes = inner.writes

        placeholders = self.module.graph.find_nodes(op="placeholder")
        read = {node: each for node, each in zip(placeholders, inner.reads, strict=False) if each}
        self.weights = {node: each for node, each in read.items() if each not in method.state}
        # This maps each placeholder for state or an input to its position among the arguments.
        self.positions = {x: method.state.index(read[x]) for x in read if x not in self.weights}
        for index, node in enumerate(placeholders[len(inner.reads) :], len(method.state)):
            self.positions[node] = index
        self.operators = [node for node in self.module.graph.nodes if _returns_tensors(node)]

    def prefix(self, count: int) -> Prefix:
        """Returns the first `count` operators. It outputs each tensor that the suffix reads."""
        nodes = list(self.module.graph.nodes)
        end = nodes.index(self.operators[count]) if count < len(self.operators) else -1
        kept = {node for node in nodes[:end] if node.op != "placeholder"}
        inside = [x for x in nodes if x in kept or (is_getitem(x) and x.args[0] in kept)]
        kept = set(inside)
        results = [node for node in inside if is_tensor(node) and not node.users.keys() <= kept]
        weights = [node for node in self.weights if not kept.isdisjoint(node.users)]

        graph = torch.fx.Graph()
        copies = {node: graph.node_copy(node) for node in weights}
        for index in range(len(self.specs)):
            same = [node for node, each in self.positions.items() if each == index]
            copies |= dict.fromkeys(same, graph.node_copy(same[0]))
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        return Prefix(
            self._as_model(graph, weights), self._signature_of(graph, self.specs), results
        )

    def side_by_side(
        self, operators: Sequence[Node], constants: Collection[Node], values: Mapping[Node, Any]
    ) -> Prefix:
        """Returns the operators unconnected. `values` has their results and other operands."""
        needed, graph = set(operators), torch.fx.Graph()
        for node in reversed(self.module.graph.nodes):
            if node in needed:
                needed.update(each for each in node.all_input_nodes if each in constants)
        weights = [node for node in self.weights if node in needed]
        copies: dict[Node, Any] = {node: graph.node_copy(node) for node in weights}
        given = {x: values[x] for each in operators for x in each.all_input_nodes if x in values}
        inputs = {node: each.contiguous() for node, each in given.items() if is_tensor(node)}
        for number, (node, value) in enumerate(inputs.items()):
            given[node] = graph.placeholder(f"x{number}")
            given[node].meta["val"] = value
        for node in self.module.graph.nodes:
            if node in needed and node not in copies:
                copies[node] = graph.node_copy(node, (copies | given).__getitem__)
        results = tensor_results(operators)
        copies |= {x: graph.node_copy(x, copies.__getitem__) for x in results if x not in copies}
        for node in results:  # Their sizes are fixed now.
            copies[node].meta["val"] = values[node].contiguous()
        graph.output(tuple(copies[node] for node in results))
        specs = [TensorSpec("", dtype_name(x.dtype), tuple(x.shape)) for x in inputs.values()]
        signature = self._signature_of(graph, specs)
        return Prefix(self._as_model(graph, weights), signature, results, list(inputs.values()))

    def _as_model(self, graph: torch.fx.Graph, weights: Sequence[Node]) -> Graph:
        module = torch.fx.GraphModule(self.module, graph)
        # Back ends read only these two attributes of an ExportedProgram.
        program = cast(Any, types.SimpleNamespace(graph_module=module, graph=graph))
        reads = [self.weights[node] for node in weights]
        specs = {name: self._graph.weights[name] for name in reads}
        return Graph({self.name: MethodGraph(program, reads, [])}, specs, self._graph.precision)

    def run(
        self,
        tensors: Mapping[str, torch.Tensor],
        arguments: Sequence[torch.Tensor],
        replaced: Mapping[Node, torch.Tensor] = {},
        keep: Collection[Node] = (),
    ) -> tuple[list[torch.Tensor], dict[Node, Any]]:
        """Returns the eager results, with `replaced` nodes overridden, and the values to `keep`."""
        known: dict[Node, Any] = {node: tensors[name] for node, name in self.weights.items()}
        known |= {node: arguments[index] for node, index in self.positions.items()}
        kept = {}

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: Node) -> Any:
                value: Any = known.get(node) if node.op == "placeholder" else super().run_node(node)
                if node in keep:
                    kept[node] = value
                if node not in replaced:
                    return value
                if (replaced[node].dtype, replaced[node].shape) != (value.dtype, value.shape):
                    return replaced[node]
                if replaced[node].equal(value):  # This keeps a view's strides, as no copy would.
                    return value
                return torch.empty_like(value).copy_(replaced[node])

            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                # A replaced value may lack the strides that a view was traced for.
                target = _aten.reshape.default if target in VIEWS else target
                return super().call_function(target, args, kwargs)

        with torch.no_grad():
            return list(Interpreter(self.module).run(enable_io_processing=False)), kept

    def _signature_of(self, graph: torch.fx.Graph, specs: Sequence[TensorSpec]) -> Signature:
        tensor = TreeSpec("tensor")
        inputs = tuple(dataclasses.replace(x, name=f"x{n}") for n, x in enumerate(specs))
        names = [f"y{n}" for n in range(len(graph.output_node().args[0]))]  # type: ignore[arg-type]
        method = MethodSignature(
            self.name,
            tuple(Parameter(spec.name, index, tensor) for index, spec in enumerate(inputs)),
            TreeSpec("tuple", (tensor,) * len(names)),
            inputs,
            output_specs(graph, inputs, names) if names else (),
        )
        return Signature({x: self.dims[x] for x in method.dim_names()}, (), {self.name: method})


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def tensor_results(operators: Sequence[Node]) -> list[Node]:
    """Returns the nodes of the operators' tensors. One with several has a `getitem` for each."""
    parts = (x for node in operators for x in ([node] if is_tensor(node) else node.users))
    return list(filter(is_tensor, parts))


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def _returns_tensors(node: Node) -> bool:
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    is_operator = node.op == "call_function" and not is_getitem(node)
    return is_operator and any(isinstance(each, torch.Tensor) for each in values)
