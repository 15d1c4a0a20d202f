"""Writes a subgraph as a standalone model, with the weights and inputs on which it fails."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

from torch_artifacts.signature import Axis
from torch_exporter.capture import graph_source
from torch_exporter.capture.files import write_weights
from torch_exporter.debugging import prefixes
from torch_exporter.debugging.bisection import Fault
from torch_exporter.debugging.debugged_model import DebuggedModel
from torch_exporter.model.spec import ModelSpec

_NEIGHBOURHOOD = 4  # How many operators the second-smallest repro holds.
_SOURCE = '''\
"""Compiled, this model differs from eager PyTorch. It needs only torch and safetensors."""

{imports}from safetensors.torch import load_file

TENSORS = load_file(__file__.removesuffix(".py") + ".safetensors")
WEIGHTS = [f"w{{n}}" for n in range({weights})]


{functions}

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in WEIGHTS:
            self.register_parameter(name, torch.nn.Parameter(TENSORS[name], requires_grad=False))

    def forward(self, *inputs):
        return {function}(*(getattr(self, name) for name in WEIGHTS), *inputs)


def saved_inputs():
    return tuple(TENSORS[f"x{{n}}"] for n in range({inputs}))


def get_inputs({dims}):
    shapes = [{shapes}]
    return tuple(map(resized, saved_inputs(), shapes))


def resized(tensor, shape):
    for axis, length in enumerate(shape):
        tensor = tensor.index_select(axis, torch.arange(length) % max(tensor.shape[axis], 1))
    return tensor


def get_cases():
    yield "fault", [("forward", saved_inputs())]


if __name__ == "__main__":
    # Put the compiler under test here, such as torch.compile(Model()).
    print(*Model()(*saved_inputs()), sep="\\n")
'''
_BUILD = """\
load("@rules_torch_export//rules:defs.bzl", "py_artifact_test", "torch_model")
load("{bzl}", "{rule}")

torch_model(
    name = "model",
    srcs = ["repro.py"],
    cases = "get_cases",
    data = ["repro.safetensors"],
    dims = {dims},
    factory = "Model",
    tags = ["manual"],
)

{rule}(
    name = "artifact",
    model = ":model",
    tags = ["manual"],
{attributes})

py_artifact_test(
    name = "test",
    artifact = ":artifact",
    tags = ["manual"],
{tolerances})
"""


@dataclasses.dataclass(frozen=True)
class Subgraph:
    description: str
    nodes: set[Node]
    results: Sequence[Node]
    has_dims: bool  # Otherwise its sizes are those of the failing call.


def subgraphs(fault: Fault) -> Iterator[Subgraph]:
    """Yields ever larger subgraphs, since a fault may need its neighbours, or dims, to show."""
    graph, last = fault.method.module.graph, fault.suspects[-1]
    results = [last] if prefixes.is_tensor(last) else list(filter(prefixes.is_tensor, last.users))
    varying = set(fault.method.positions)
    for node in graph.nodes:
        if not varying.isdisjoint(node.all_input_nodes):
            varying.add(node)
    needed = _ancestors(results, set())
    before = [x for x in fault.method.operators if x in needed and (x in varying or x is last)]
    for count in dict.fromkeys(min(each, len(before)) for each in (1, _NEIGHBOURHOOD)):
        chosen = set(before[-count:])
        inside = {*chosen, *(x for each in chosen for x in each.users if prefixes.is_getitem(x))}
        nodes = _ancestors(results, varying - inside)
        description = "the operator" if count == 1 else f"{count} operators"
        yield Subgraph(description, nodes, results, False)
    yield Subgraph("all that leads to the operator", needed, results, True)
    everything = {node for node in graph.nodes if node.op in ("call_function", "get_attr")}
    yield Subgraph("the whole method", everything, graph.output_node().args[0], True)


def _ancestors(nodes: Sequence[Node], boundary: set[Node]) -> set[Node]:
    """Returns the nodes and all that they depend on, short of `boundary` and the placeholders."""
    found, waiting = set(), list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in found and node not in boundary and node.op != "placeholder":
            found.add(node)
            waiting += node.all_input_nodes
    return found


def write_model(folder: Path, fault: Fault, subgraph: Subgraph, model: DebuggedModel) -> ModelSpec:
    """Writes repro.py and repro.safetensors, and returns the attributes of their torch_model."""
    method, dims = fault.method, fault.method.dims | dict(model.request.signature.dims)
    used = {x for node in subgraph.nodes for x in node.all_input_nodes} | set(subgraph.results)
    used |= set(method.positions) if subgraph.has_dims else set()
    taken = [node for node in method.module.graph.nodes if node in used - subgraph.nodes]
    _, values = method.run(model.tensors, fault.arguments, keep=set(taken))
    weights = [node for node in taken if node in method.weights]
    inputs = [node for node in taken if prefixes.is_tensor(node) and node not in method.weights]

    graph = torch.fx.Graph()
    copies: dict[Node, Any] = values | {x: graph.placeholder(x.name) for x in (*weights, *inputs)}
    for node in (each for each in method.module.graph.nodes if each in subgraph.nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.target in prefixes.VIEWS:  # Saved tensors lack the strides that were traced.
            copies[node].target = torch.ops.aten.reshape.default
    graph.output(tuple(copies[node] for node in subgraph.results))
    functions: list[str] = []
    function = graph_source.add_function(torch.fx.GraphModule(method.module, graph), functions)

    shapes = [
        method.specs[method.positions[x]].shape if subgraph.has_dims else values[x].shape
        for x in inputs
    ]
    # The variant for empty inputs has a dim that `torch_model` would refuse.
    shapes = [
        [x.length(0) if isinstance(x, Axis) and not dims[x.dim].max else x for x in shape]
        for shape in shapes
    ]
    dims = {x.dim: dims[x.dim] for shape in shapes for x in shape if isinstance(x, Axis)}
    source = _SOURCE.format(
        imports=graph_source.IMPORTS,
        functions="\n\n".join(functions),
        function=function,
        weights=len(weights),
        inputs=len(inputs),
        dims=", ".join(dims),
        shapes=", ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes),
    )
    (folder / "repro.py").write_text(source, encoding="utf-8")
    saved = {f"w{n}": values[node] for n, node in enumerate(weights)}
    saved |= {f"x{n}": values[node] for n, node in enumerate(inputs)}
    write_weights(folder / "repro.safetensors", saved, {})
    return ModelSpec("repro.py", "Model", module="repro", dims=dims, cases="get_cases")


def write_build_file(
    folder: Path,
    spec: ModelSpec,
    rule: str,
    attributes: Mapping[str, Any],
    tolerances: Mapping[str, float | None],
) -> None:
    def lines(values: Mapping[str, Any]) -> str:
        return "".join(f"    {key} = {x!r},\n" for key, x in values.items() if x is not None)

    bzl, _, name = rule.rpartition("%")
    text = _BUILD.format(
        bzl=bzl,
        rule=name,
        dims={name: dataclasses.astuple(dim) for name, dim in spec.dims.items()},
        attributes=lines({**attributes, "validate": False}),  # The test is to fail, not the build.
        tolerances=lines(tolerances),
    )
    (folder / "BUILD.bazel").write_text(text, encoding="utf-8")
