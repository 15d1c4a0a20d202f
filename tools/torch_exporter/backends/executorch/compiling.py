"""Compiles every method into one program, with the weights built in."""

import json

from torch_artifacts.signature import Signature
from torch_exporter.backends import CompileRequest
from torch_exporter.backends.executorch import (
    lowering,
    quantization,
    rewrites,
    run_check,
    tracing,
    upcasting,
    xnnpack,
)
from torch_exporter.backends.executorch.code_files import DETAILS, PROGRAM, WEIGHTS
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.lowering import method_export

warm_up = xnnpack.warm_up


def compile(request: CompileRequest) -> None:
    graph, signature, settings = request.graph, request.signature, request.settings
    checkpoint = request.require_weights()
    request.require_known_options(lowering.OPTIONS)
    weights = {name: checkpoint[name] for name in graph.weights}
    upcast = upcasting.upcast_weights(graph, weights)
    table = rewrites.WITH_XNNPACK if settings.get("xnnpack", True) else rewrites.PORTABLE
    quantized = quantization.to_int8(request, upcast) if settings.get("quantize") else {}
    exported = {}
    for name in signature.methods:
        module = quantized.get(name) or tracing.module_for(graph, signature, name, upcast, table)
        with while_doing(f"preparing '{name}' for ExecuTorch"):
            exported[name] = method_export.export(module, signature, name)
    # The initial state is stored as the result of one more method.
    initial_state = _unused_method_name(signature) if signature.state else None
    state = [weights[spec.name] for spec in signature.state]
    operators = lowering.write_program(
        request, exported, constant_methods={initial_state: state} if initial_state else {}
    )
    data = request.code / WEIGHTS if settings.get("separate_weights") else None
    if data and not data.exists():
        raise ExportError("`separate_weights` is set, but the model has no weights.")
    details = {"initial_state": initial_state, "operators": operators}
    (request.code / DETAILS).write_text(json.dumps(details))
    run_check.run_examples(request, request.code / PROGRAM, data, weights)


def _unused_method_name(signature: Signature) -> str:
    name = "initial_state"
    while name in signature.methods:
        name += "_"
    return name
