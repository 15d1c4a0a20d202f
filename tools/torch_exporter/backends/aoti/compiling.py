"""Compiles each method to a shared library. It sees the weights' values only with `freeze`."""

import dataclasses
import json
import math
from typing import Any

import torch

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.aoti import (
    common,
    convolutions,
    cpp_build,
    inductor,
    linking,
    packed_layers,
)
from torch_exporter.backends.aoti.state_in_place import put_rows
from torch_exporter.capture.graph import WeightSpec
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import cpu_level
from torch_exporter.lowering import method_export, precision, symbols
from torch_exporter.lowering.padding import pad_before_convolutions
from torch_exporter.lowering.state_writes import as_row_scatters

warm_up = inductor.warm_up


def compile(request: CompileRequest) -> None:
    graph, signature = request.graph, request.signature
    freeze = bool(request.settings.get("freeze"))
    frozen_weights = request.require_weights() if freeze else None
    if not request.cpu or (cpu := cpu_level(request.cpu)).architecture != "x86_64":
        raise ExportError("AOTInductor needs --cpu, with a level of x86-64.")
    generator = inductor.Generator(cpu, request.compiler, freeze, request.options)
    precision.require_effect(request)
    half = request.settings.get("precision")
    pad_before_convolutions(graph, half)
    specs = precision.weight_specs(graph, half)
    matmul_weights = precision.matmul_weights(graph, half)
    # All CPU levels share the weights, and so either all use our kernels or none does.
    has_avx2 = all(
        "avx2" in cpu_level(each).features for each in (request.cpu, *request.other_cpus)
    )
    packings = packed_layers.rewrite(graph) if has_avx2 and not half else {}
    for name, packing in packings.items():
        specs[name] = WeightSpec.of(packing(torch.empty(specs[name].shape, device="meta")))
    if not freeze:  # Freezing picks layouts by itself.
        specs |= convolutions.prepare(graph, specs)
    as_row_scatters(graph, put_rows)
    weights = {name: spec.empty() for name, spec in specs.items()}
    for name, tensor in weights.items():
        if frozen_weights:
            tensor.copy_(packings.get(name, torch.as_tensor)(frozen_weights[name]))
        else:
            # If Inductor does build a value into the code, the NaN makes validation fail.
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)

    models, operators = [], {}
    interpreter = precision.interpreter_for(half)
    for index, name in enumerate(signature.methods):
        arguments = method_export.argument_specs(signature, name)
        with while_doing(f"compiling '{name}' with Inductor"):
            module = method_export.module_for(
                graph, signature, name, weights, in_place=True, interpreter=interpreter
            )
            program = method_export.export(module, signature, name)
            source = generator.generate(program)
        symbols.require_every_size(program.graph_module, arguments, signature.dims, "Inductor")
        sizes = map(inductor.stored_size, generator.constants.values())
        blob_size = linking.BLOB_PADDING + sum(map(linking.aligned, sizes))
        library = request.code / linking.LIBRARY.format(index)
        work = request.scratch / f"method{index}"
        cpp_build.build_library(source, blob_size, request.compiler, work, request.cache, library)
        (request.debug_files / f"{name}.wrapper.cpp").write_text(source.wrapper, encoding="utf-8")
        (request.debug_files / f"{name}.kernels.cpp").write_text(source.kernels, encoding="utf-8")
        operators[name] = common.count_operators(program, source.extern_operators)
        models.append({"method": name, "extern": source.extern_operators})

    # The blob holds weights, which linking fills in, and constants that Inductor created.
    attributes = method_export.attribute_names(graph)
    weight_names = {attribute: name for name, attribute in attributes.items()}
    constants: list[dict[str, Any]] = []
    with (request.code / linking.CONSTANTS).open("wb") as created:
        for attribute, tensor in generator.constants.items():
            constant: dict[str, Any] = {"size": inductor.stored_size(tensor)}
            if attribute in weight_names:
                name = weight_names[attribute]
                constant |= {"weight": name, "spec": dataclasses.asdict(specs[name])}
                constant["given_as"] = [graph.weights[name].dtype, graph.weights[name].shape]
                constant["packing"] = vars(packings[name]) if name in packings else None
            else:
                created.write(inductor.stored_bytes(tensor))
            constants.append(constant)
    details = {"frozen": freeze, "models": models, "constants": constants}
    details |= {"operators": operators, "matmul_weights": matmul_weights}
    (request.code / linking.DETAILS).write_text(json.dumps(details))
