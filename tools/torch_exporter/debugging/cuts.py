"""Cuts a method in two: a start to compile, and a rest that eager PyTorch runs on its results."""

import dataclasses
import operator
import types
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import torch
from torch.fx import Node

from torch_artifacts.nesting import Nest
from torch_artifacts.signature import MethodSignature, Parameter, Signature
from torch_exporter.capture.graph import Graph, MethodGraph
from torch_exporter.capture.tracing import output_specs
from torch_exporter.lowering import programs

_aten = torch.ops.aten
VIEWS = (_aten.view.default, _aten._unsafe_view.default)


@dataclasses.dataclass(frozen=True)
class Start:
    graph: Graph
    signature: Signature
    results: Sequence[Node]  # Its outputs, as nodes of the whole method.


class PureMethod:
    """Takes its state before its inputs, and gives its new state before its outputs."""

    def __init__(self, graph: Graph, signature: Signature, name: str) -> None:
        self.name, self._graph, self._dims = name, graph, signature.dims
        method, inner = signature.methods[name], graph.methods[name]
        self.module = inner.program.graph_module
        self.specs = tuple(programs.arguments(signature, name))
        self.result_names = [*inner.writes, *(spec.name for spec in method.outputs)]
        self.writes = inner.writes

        placeholders = self.module.graph.find_nodes(op="placeholder")
        read = {node: each for node, each in zip(placeholders, inner.reads, strict=False) if each}
        self.weights = {node: each for node, each in read.items() if each not in method.state}
        # For each node that stands for an argument, that argument's place.
        self.places = {x: method.state.index(read[x]) for x in read if x not in self.weights}
        for place, node in enumerate(placeholders[len(inner.reads) :], len(method.state)):
            self.places[node] = place
        self.operators = [node for node in self.module.graph.nodes if _gives_tensors(node)]

    def start(self, count: int) -> Start:
        """Up to and with the `count`-th operator."""
        nodes = list(self.module.graph.nodes)
        end = nodes.index(self.operators[count]) if count < len(self.operators) else -1
        kept = {node for node in nodes[:end] if node.op != "placeholder"}
        inside = [x for x in nodes if x in kept or (is_part(x) and x.args[0] in kept)]
        kept = set(inside)
        results = [node for node in inside if is_tensor(node) and not node.users.keys() <= kept]
        weights = [node for node in self.weights if not kept.isdisjoint(node.users)]

        graph = torch.fx.Graph()
        copies = {node: graph.node_copy(node) for node in weights}
        for place in range(len(self.specs)):
            same = [node for node, each in self.places.items() if each == place]
            copies |= dict.fromkeys(same, graph.node_copy(same[0]))
        for node in inside:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in results))
        return Start(self._graph_of(graph, weights), self._signature_of(graph), results)

    def run(
        self,
        tensors: Mapping[str, torch.Tensor],
        arguments: Sequence[torch.Tensor],
        replaced: Mapping[Node, torch.Tensor] = {},
        keep: Collection[Node] = (),
    ) -> tuple[list[torch.Tensor], dict[Node, Any]]:
        """In eager PyTorch. Gives the results, and the values of the nodes to `keep`."""
        known: dict[Node, Any] = {node: tensors[name] for node, name in self.weights.items()}
        known |= {node: arguments[place] for node, place in self.places.items()}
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
                if replaced[node].equal(value):  # Such as a view, whose strides no copy would have.
                    return value
                return torch.empty_like(value).copy_(replaced[node])

            def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
                # The copy of a slice has other strides than were traced.
                target = _aten.reshape.default if target in VIEWS else target
                return super().call_function(target, args, kwargs)

        with torch.no_grad():
            return list(Interpreter(self.module).run(enable_io_processing=False)), kept

    def _graph_of(self, graph: torch.fx.Graph, weights: Sequence[Node]) -> Graph:
        module = torch.fx.GraphModule(self.module, graph)
        # Back ends read no more of an ExportedProgram.
        program = cast(Any, types.SimpleNamespace(graph_module=module, graph=graph))
        reads = [self.weights[node] for node in weights]
        specs = {name: self._graph.weights[name] for name in reads}
        return Graph({self.name: MethodGraph(program, reads, [])}, specs, self._graph.precision)

    def _signature_of(self, graph: torch.fx.Graph) -> Signature:
        tensor = Nest("tensor")
        inputs = tuple(dataclasses.replace(x, name=f"x{n}") for n, x in enumerate(self.specs))
        names = [f"y{n}" for n in range(len(graph.output_node().args[0]))]  # type: ignore[arg-type]
        method = MethodSignature(
            self.name,
            tuple(Parameter(spec.name, place, tensor) for place, spec in enumerate(inputs)),
            Nest("tuple", (tensor,) * len(names)),
            inputs,
            output_specs(graph, inputs, names) if names else (),
        )
        return Signature({x: self._dims[x] for x in method.dim_names()}, (), {self.name: method})


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def is_part(node: Node) -> bool:
    """Whether it picks one of an operator's results."""
    return node.target is operator.getitem


def _gives_tensors(node: Node) -> bool:
    values = torch.utils._pytree.tree_leaves(node.meta.get("val"))
    is_operator = node.op == "call_function" and not is_part(node)
    return is_operator and any(isinstance(each, torch.Tensor) for each in values)
