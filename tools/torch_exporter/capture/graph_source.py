"""Prints a graph as Python source that needs only PyTorch and holds none of the model's names."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.errors import ExportError

IMPORTS = "import math\nimport operator\n\nimport torch\n"
_aten = torch.ops.aten
_PYTHON_MODULES = {"_operator": "operator", "math": "math", "torch": "torch"}
# The message of an assertion may quote the user's names, so it is replaced.
_ASSERTS = (_aten._assert_scalar.default, _aten._assert_async.msg)


def add_function(module: torch.fx.GraphModule, functions: list[str]) -> str:
    """Adds a function for the graph, after those for its branches, and returns its name."""
    names: dict[Node, str] = {}
    parameters, lines = [], []
    last_user = {used: node for node in module.graph.nodes for used in node.all_input_nodes}
    for node in module.graph.nodes:
        name = names[node] = f"v{len(names)}"
        if node.op == "placeholder":
            parameters.append(name)
        elif node.op == "get_attr":
            names[node] = add_function(getattr(module, node.target), functions)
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
    args = (node.args[0], "a check of the model failed") if node.target in _ASSERTS else node.args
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
