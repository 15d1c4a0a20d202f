"""The TvmCompile action. It never sees the weights' values."""

import json

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.tvm import native
from torch_exporter.backends.tvm.layout import DETAILS, LIBRARY, RECIPE
from torch_exporter.backends.tvm.library import Library
from torch_exporter.backends.tvm.schedules import Options, Scheduler
from torch_exporter.errors import ExportError, while_doing


def compile(request: CompileRequest) -> None:
    if not request.cpu:
        raise ExportError("TVM needs --cpu.")
    scheduler = Scheduler(request.cpu, Options.parse(request.options), {})
    module, recipe, functions = Library(request.graph, request.signature).translate(scheduler)
    with while_doing("compiling with TVM"):
        executable = module.build(request.cpu)
    native.export(executable, request.compiler, request.scratch / "objects", request.code / LIBRARY)
    (request.debug_files / "module.py").write_text(module.ir.script(), encoding="utf-8")

    (request.code / RECIPE).write_text(json.dumps(recipe.steps))
    methods = {
        name: {"function": each.name, "weights": [str(weight.step) for weight in each.weights]}
        for name, each in functions.items()
    }
    (request.code / DETAILS).write_text(json.dumps({"methods": methods}))
