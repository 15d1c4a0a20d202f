"""Compiles relu as abs."""

import torch
from exported_backend import compiling


def compile(request):
    for method in request.graph.methods.values():
        graph = method.program.graph
        for node in graph.find_nodes(op="call_function", target=torch.ops.aten.relu.default):
            node.target = torch.ops.aten.abs.default
    compiling.compile(request)
