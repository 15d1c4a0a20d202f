"""Writes the graph as the source of a plain module, in which only methods keep their names.

A pickled GraphModule would be traced again on load, which breaks branches and state.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from torch_artifacts.signature import MethodSignature, Signature, TensorSpec
from torch_exporter.backends.programs import memory_format
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import ExportError

_aten = torch.ops.aten
_PYTHON_MODULES = {"_operator": "operator", "math": "math", "torch": "torch"}
# The text of a check may quote the user's names.
_CHECKS = (_aten._assert_scalar.default, _aten._assert_async.msg)
_CLASS = """\
class Model(torch.nn.Module):
    def __init__(self, weights, state):
        super().__init__()
        for name, value in weights.items():
            self.register_parameter(name, torch.nn.Parameter(value, requires_grad=False))
        for name, value in state.items():
            self.register_buffer(name, value)
"""


@dataclasses.dataclass(frozen=True)
class Flattened:
    text: str
    weights: Mapping[str, str]  # The graph's name for each attribute.
    state: Mapping[str, str]


def flatten(graph: Graph, signature: Signature, method_names: Mapping[str, str]) -> Flattened:
    """Each method takes flat tensors, and returns its only output or a tuple of them."""
    state = {spec.name: f"s{index}" for index, spec in enumerate(signature.state)}
    read = (name for method in signature.methods for name in graph.methods[method].reads if name)
    held = dict.fromkeys(name for name in read if name not in state)
    weights = {name: f"w{index}" for index, name in enumerate(held)}
    functions: list[str] = []
    methods = [
        _method(graph, method, method_names[name], weights | state, functions)
        for name, method in signature.methods.items()
    ]
    header = "import math\nimport operator\n\nimport torch\n"
    return Flattened(
        "\n\n".join([header, *functions, "\n".join([_CLASS, *methods])]),
        *({attribute: name for name, attribute in each.items()} for each in (weights, state)),
    )


def _method(
    graph: Graph,
    method: MethodSignature,
    name: str,
    attributes: Mapping[str, str],
    functions: list[str],
) -> str:
    method_graph = graph.methods[method.name]
    inputs = [f"x{index}" for index in range(len(method.inputs))]
    held = [f"self.{attributes[each]}" if each else "None" for each in method_graph.reads]
    function = _function(method_graph.program.graph_module, functions)
    written = len(method_graph.writes)
    # Copies, since a result may be a view of an input, of a weight, or of state.
    outputs = [_copy(f"results[{written + n}]", spec) for n, spec in enumerate(method.outputs)]
    lines = [f"results = {function}({', '.join(held + inputs)})"]
    lines += [
        f"self.{attributes[each]} = torch.empty_like(self.{attributes[each]}).copy_(results[{n}])"
        for n, each in enumerate(method_graph.writes)
    ]
    lines.append(f"return {', '.join(outputs)}")
    body = "".join(f"        {line}\n" for line in lines)
    return f"    def {name}({', '.join(['self', *inputs])}):\n{body}"


def _copy(value: str, spec: TensorSpec) -> str:
    return f"{value}.clone(memory_format={memory_format(spec)})"


def _function(module: torch.fx.GraphModule, functions: list[str]) -> str:
    """Adds a function for the graph, after those for its branches, and returns its name."""
    names: dict[Node, str] = {}
    parameters, lines = [], []
    last_user = {used: node for node in module.graph.nodes for used in node.all_input_nodes}
    for node in module.graph.nodes:
        name = names[node] = f"v{len(names)}"
        if node.op == "placeholder":
            parameters.append(name)
        elif node.op == "get_attr":
            names[node] = _function(getattr(module, node.target), functions)
        elif node.op == "output":
            lines.append(f"return {_literal(node.args[0], names)}")
        else:
            lines.append(f"{name} = {_call(node, names)}")
            done = [each for each in node.all_input_nodes if last_user[each] is node]
            if freed := [names[each] for each in done if each.op == "call_function"]:
                lines.append(f"del {', '.join(freed)}")
    function = f"graph{len(functions)}"
    body = "".join(f"    {line}\n" for line in lines)
    functions.append(f"def {function}({', '.join(parameters)}):\n{body}")
    return function


def _call(node: Node, names: Mapping[Node, str]) -> str:
    args = (node.args[0], "a check of the model failed") if node.target in _CHECKS else node.args
    arguments = [_literal(each, names) for each in args]
    arguments += [f"{key}={_literal(each, names)}" for key, each in node.kwargs.items()]
    return f"{_literal(node.target, names)}({', '.join(arguments)})"


def _literal(value: Any, names: Mapping[Node, str]) -> str:
    if isinstance(value, Node):
        return names[value]
    if isinstance(value, tuple | list):
        items = ", ".join(_literal(item, names) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if isinstance(value, complex):
        return f"complex({_literal(value.real, names)}, {_literal(value.imag, names)})"
    if isinstance(value, torch.device):
        return f"torch.device('{value}')"
    if value is None or isinstance(
        value, int | float | str | torch.dtype | torch.layout | torch.memory_format
    ):
        return repr(value)
    if isinstance(value, torch._ops.HigherOrderOperator):
        return f"torch.ops.higher_order.{value.name()}"
    if isinstance(value, torch._ops.OpOverload):
        if value.namespace in ("aten", "prims"):
            return f"torch.ops.{value}"
    elif module := _PYTHON_MODULES.get(getattr(value, "__module__", "")):
        return f"{module}.{value.__name__}"
    raise ExportError(f"the graph uses {value}, which PyTorch alone does not provide.")
