"""Compiles every method into one program, with the weights built in."""

import functools
import json
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from executorch.runtime import Runtime

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.executorch import (
    int4,
    lowering,
    quantization,
    rewrites,
    state_in_place,
    tracing,
    xnnpack,
)
from torch_exporter.backends.executorch.decompositions import decompose
from torch_exporter.backends.executorch.linking import DETAILS, PROGRAM, WEIGHTS
from torch_exporter.backends.sanity_check import find_mismatch
from torch_exporter.capture import guards
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.lowering import method_export
from torch_exporter.lowering.state_writes import as_row_scatters

_NOISE = ("[cpuinfo_utils", "with type id", "Traceback", "  ", "Process Fork")
_MAX_LINES = 8
warm_up = xnnpack.warm_up


def compile(request: CompileRequest) -> None:
    graph, signature, settings = request.graph, request.signature, request.settings
    checkpoint = request.require_weights()
    request.require_known_options(lowering.OPTIONS)
    weights = {name: checkpoint[name] for name in graph.weights}
    scattered = as_row_scatters(graph, state_in_place.put_rows, always=True)
    upcast = tracing.upcast_weights(graph, weights)
    table = rewrites.WITH_XNNPACK if settings.get("xnnpack", True) else rewrites.PORTABLE
    if settings.get("quantize") == "int4":
        table = {**table, **int4.rewrites(request, upcast)}
    quantized = quantization.to_int8(request, upcast) if settings.get("quantize") == "int8" else {}
    exported, decomposer = (
        {},
        functools.partial(decompose, partitioners=lowering.partitioners_for(request)),
    )
    for name in signature.methods:
        module = quantized.get(name) or method_export.module_for(
            graph, signature, name, upcast, interpreter=tracing.interpreter_for(table)
        )
        with while_doing(f"preparing '{name}' for ExecuTorch"), guards.suppressed_in_convolutions():
            exported[name] = method_export.decomposed(module, signature, name, decomposer)
            specs = method_export.argument_specs(signature, name)
            guards.require_whole_range(
                exported[name].graph_module, specs, signature.dims, "ExecuTorch"
            )
    # The initial state is stored as the result of one more method.
    initial_state = "initial_state" if signature.state else None
    while initial_state and initial_state in signature.methods:
        initial_state += "_"
    state = [weights[spec.name] for spec in signature.state]
    constant_methods = {initial_state: state} if initial_state else {}
    details = lowering.write_program(request, exported, constant_methods, scattered)
    data = request.code / WEIGHTS if settings.get("separate_weights") else None
    if data and not data.exists():
        raise ExportError("`separate_weights` is set, but the model has no weights.")
    (request.code / DETAILS).write_text(json.dumps({"initial_state": initial_state, **details}))
    _run_examples(request, data, weights)


def _run_examples(
    request: CompileRequest, data: Path | None, weights: Mapping[str, torch.Tensor]
) -> None:
    """Runs the program on the example inputs, and raises if it fails or differs from the graph.

    A kernel that lacks a dtype or a rank fails only when called, and a delegate that misreads an
    operator never fails at all. This uses a child process, as kernels may abort.
    """
    with tempfile.TemporaryFile("w+", errors="replace") as log:

        def run() -> None:
            os.dup2(log.fileno(), 2)
            sys.stderr = sys.__stderr__
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
            loaded = Runtime.get().load_program(request.code / PROGRAM, data_path=data)
            methods = {name: loaded.load_method(name) for name in request.signature.methods}
            if problem := find_mismatch(request, weights, lambda name, x: methods[name].execute(x)):
                sys.exit(problem)

        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        if child.exitcode:
            log.seek(0)
            lines = [line.rstrip() for line in log if not any(each in line for each in _NOISE)]
            title = f"The program fails on its example inputs (status {child.exitcode}):"
            raise ExportError(
                "\n  ".join([title, *lines[:_MAX_LINES]])
                + "\nChange that part of the model, or try `xnnpack = False` or another back end."
            )
