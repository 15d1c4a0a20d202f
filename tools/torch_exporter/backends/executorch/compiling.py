"""The ExecutorchCompile action."""

import json

import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends import CompileRequest
from torch_exporter.backends.executorch import (
    lowering,
    quantizing,
    rewrites,
    row_major,
    trial,
    xnnpack,
)
from torch_exporter.backends.executorch.layout import DETAILS, PROGRAM, WEIGHTS
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.lowering import programs

warm_up = xnnpack.warm_up


def compile(request: CompileRequest) -> None:
    if not request.weights:
        raise ExportError("ExecuTorch needs --weights.")
    graph, signature, settings = request.graph, request.signature, request.settings
    weights = {name: request.weights[name] for name in graph.weights}
    widened = row_major.widened_weights(graph, weights)
    table = rewrites.WITH_XNNPACK if settings.get("xnnpack", True) else rewrites.PORTABLE
    modules: dict[str, torch.nn.Module] = {
        name: row_major.module_for(graph, signature, name, widened, table)
        for name in signature.methods
    }
    if settings.get("quantize"):
        modules = quantizing.to_int8(request, widened)

    exported = {}
    for name, module in modules.items():
        with while_doing(f"preparing '{name}' for ExecuTorch"):
            exported[name] = programs.export(module, signature, name)
    initial_state = _unused_method_name(signature) if signature.state else None
    lowered = lowering.lower(
        exported,
        signature,
        constant_methods={initial_state: [weights[spec.name] for spec in signature.state]}
        if initial_state
        else {},
        xnnpack=settings.get("xnnpack", True),
        separate_weights=settings.get("separate_weights", False),
        options=request.options,
    )
    lowered.write(request.code, request.debug_files / "program.txt")
    if settings.get("separate_weights") and not (request.code / WEIGHTS).exists():
        raise ExportError("`separate_weights` is set, but the model has no weights.")
    details = {"initial_state": initial_state, "operators": lowered.operators}
    (request.code / DETAILS).write_text(json.dumps(details))
    data = request.code / WEIGHTS if settings.get("separate_weights") else None
    trial.run_examples(request, request.code / PROGRAM, data, weights)


def _unused_method_name(signature: Signature) -> str:
    name = "initial_state"
    while name in signature.methods:
        name += "_"
    return name
