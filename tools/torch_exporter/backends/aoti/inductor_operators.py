"""How much of a program Inductor compiled."""

import json

import torch


def count(program: torch.export.ExportedProgram, extern_operators: str | None) -> dict[str, int]:
    """`extern_operators` is Inductor's JSON of those that it leaves to torch's dispatcher."""
    modules = (x for x in program.graph_module.modules() if isinstance(x, torch.fx.GraphModule))
    nodes = (node for module in modules for node in module.graph.nodes)
    operators = sum(isinstance(node.target, torch._ops.OpOverload) for node in nodes)
    dispatched = len(json.loads(extern_operators)["nodes"]) if extern_operators else 0
    return {"compiled": max(operators - dispatched, 0), "dispatched": dispatched}
