"""Writes a file for each method into the code folder."""

import torch

from torch_exporter.backends import CompileRequest
from torch_exporter.lowering import method_export


def compile(request: CompileRequest) -> None:
    request.require_known_options([])
    graph, signature, stored = request.graph, request.signature, request.require_weights()
    # The graph may depend on the strides that the weights had when it was traced.
    weights = {name: spec.empty().copy_(stored[name]) for name, spec in graph.weights.items()}
    for name in signature.methods:
        # The module takes the state and the inputs, and returns the outputs and the new state.
        module = method_export.module_for(graph, signature, name, weights)
        program = method_export.export(module, signature, name)
        torch.export.save(program, request.code / f"{name}.pt2")
