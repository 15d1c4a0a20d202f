"""The AotiCompile action. Unless it freezes them, it never sees the weights' values."""

import dataclasses
import json
import math
from typing import Any

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.aoti import convolutions, inductor, inductor_operators, native
from torch_exporter.backends.aoti.layout import BLOB_END, CONSTANTS, LAYOUT, aligned, library_name
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import cpu_level
from torch_exporter.lowering import precision, programs, symbols
from torch_exporter.lowering.padding import pad_before_convolutions

warm_up = inductor.warm_up


def compile(request: CompileRequest) -> None:
    graph, signature = request.graph, request.signature
    freeze = bool(request.settings.get("freeze"))
    if freeze and not request.weights:
        raise ExportError("`freeze` needs --weights.")
    if not request.cpu or cpu_level(request.cpu).architecture != "x86_64":
        raise ExportError("AOTInductor needs --cpu, with a level of x86-64.")
    generator = inductor.Generator(
        cpu=cpu_level(request.cpu),
        compiler=request.compiler,
        freeze=freeze,
        options=request.options,
    )
    precision.require_an_effect(request)
    half = request.settings.get("precision")
    pad_before_convolutions(graph, half)
    specs = precision.weight_specs(graph, half)
    in_products = precision.weights_in_products(graph, half)
    if not freeze:  # Freezing picks layouts by itself.
        specs |= convolutions.prepare(graph, specs)
    weights = {name: spec.empty() for name, spec in specs.items()}
    for name, tensor in weights.items():
        if freeze and request.weights:
            tensor.copy_(request.weights[name])
        else:
            # Should the compiler still read a value, that will show.
            tensor.fill_(math.nan if tensor.is_floating_point() else 0)

    models, operators = [], {}
    interpreter = precision.interpreter_for(half)
    smallest = {name: dim.min for name, dim in signature.dims.items()}
    for index, name in enumerate(signature.methods):
        arguments = programs.arguments(signature, name)
        shapes = [spec.shape_at(smallest) for spec in arguments]
        with while_doing(f"compiling '{name}' with Inductor"):
            module = programs.module_for(
                graph, signature, name, weights, in_place=True, interpreter=interpreter
            )
            program = programs.export(module, signature, name)
            source = generator.generate(program, shapes)
        symbols.require_every_size(program.graph_module, arguments, signature.dims, "Inductor")
        blob_size = BLOB_END + sum(
            aligned(inductor.stored_size(each)) for each in generator.constants.values()
        )
        library = request.code / library_name(index)
        work = request.scratch / f"method{index}"
        native.build_library(source, blob_size, request.compiler, work, request.cache, library)
        (request.debug_files / f"{name}.wrapper.cpp").write_text(source.wrapper, encoding="utf-8")
        (request.debug_files / f"{name}.kernels.cpp").write_text(source.kernels, encoding="utf-8")
        operators[name] = inductor_operators.count(program, source.extern_operators)
        models.append(
            {
                "method": name,
                "extern_operators": source.extern_operators,
                "packing": {"shapes": shapes, "filters": source.filters},
            }
        )

    weight_names = {held: name for name, held in programs.attribute_names(graph).items()}
    constants: list[dict[str, Any]] = []
    with (request.code / CONSTANTS).open("wb") as made:
        for held, tensor in generator.constants.items():
            constant: dict[str, Any] = {"size": inductor.stored_size(tensor)}
            if held in weight_names:
                name = weight_names[held]
                constant |= {"weight": name, "spec": dataclasses.asdict(specs[name])}
                constant["given_as"] = graph.weights[name].dtype
            else:
                made.write(inductor.stored_bytes(tensor))
            constants.append(constant)
    layout = {"cpu": request.cpu, "frozen": freeze, "models": models, "constants": constants}
    layout |= {"operators": operators, "in_products": in_products}
    (request.code / LAYOUT).write_text(json.dumps(layout))
