"""The TvmCompile action. It never sees the weights' values."""

import json
from typing import Any

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.tvm import native, packing
from torch_exporter.backends.tvm.codegen.module import Module, target
from torch_exporter.backends.tvm.layout import DETAILS, LIBRARY, RECIPE
from torch_exporter.backends.tvm.library import Library
from torch_exporter.backends.tvm.recipe import Recipe
from torch_exporter.backends.tvm.schedules import Options, Scheduler
from torch_exporter.backends.tvm.tuning_log import TuningLog, require_pinned_dims
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import Gpus


def compile(request: CompileRequest) -> Gpus | None:
    if not request.cpu:
        raise ExportError("TVM needs --cpu.")
    if request.is_for_gpu and (request.options or request.extra_inputs):
        raise ExportError("`options` and `tuning_log` are for the CPU. On CUDA, leave them out.")
    options, log = Options.parse(request.options, request.settings), _tuning_log(request)
    if log:
        _refuse_stale(request, log.other_target(request.cpu, options))
    tuned = log.schedules() if log else {}
    scheduler = Scheduler("cuda" if request.is_for_gpu else request.cpu, options, tuned)
    module, recipe, functions = Library(request.graph, request.signature).translate(scheduler)
    if not request.is_for_debugging:
        _require_narrowed_weights(options, recipe)
    if log and not request.is_for_debugging:
        _refuse_stale(request, log.other_tasks(scheduler.tasks))
    with while_doing("compiling with TVM"):
        gpus = _build(request, module, request.cpu)
    (request.debug_files / "module.py").write_text(module.ir.script(), encoding="utf-8")

    used = {weight.step for each in functions.values() for weight in each.weights}
    (request.code / RECIPE).write_text(json.dumps(recipe.to_json(used)))
    methods = {
        name: {"function": each.name, "weights": [str(weight.step) for weight in each.weights]}
        for name, each in functions.items()
    }
    schedules = {"default": len(scheduler.tasks) - len(tuned), "tuned": len(tuned)}
    (request.code / DETAILS).write_text(json.dumps({"methods": methods, "schedules": schedules}))
    return gpus


def _require_narrowed_weights(options: Options, recipe: Recipe) -> None:
    """Otherwise the attribute would only loosen the tests' tolerance."""
    steps = {step.get("function") for step in recipe.steps}
    for attribute, step in (("precision", packing.narrowed), ("quantize", packing.int8_words)):
        if getattr(options, attribute) and step.__name__ not in steps:
            raise ExportError(
                f"`{attribute}` would change nothing: no product or convolution with float32 "
                "weights is large enough. Leave it out."
            )


def _build(request: CompileRequest, module: Module, cpu: str) -> Gpus | None:
    def export(executable: Any) -> None:
        objects = request.scratch / "objects"
        native.export(executable, request.compiler, objects, request.code / LIBRARY)

    if not request.is_for_gpu:
        export(module.build(target(cpu)))
        return None
    from torch_exporter.backends.tvm import cuda  # Only now, since it needs NVIDIA's wheels.

    archs = request.cuda_archs or cuda.DEFAULT_ARCHS
    cuda.load_module_factory(request.compiler, request.scratch)
    with cuda.compiled_for(archs, request.debug_files / "kernels.cu"):
        export(module.build(cuda.target(target(cpu), archs)))
    return Gpus(archs, later=True)


def _tuning_log(request: CompileRequest) -> TuningLog | None:
    path = request.extra_inputs.get("tuning_log")
    if path or ("tune_command" in request.settings and not request.is_for_debugging):
        require_pinned_dims(request.signature)
    return TuningLog.read(path) if path else None


def _refuse_stale(request: CompileRequest, reason: str | None) -> None:
    if reason:
        command = request.settings.get("tune_command", f"python -m {__package__}.tuning")
        raise ExportError(
            f"{request.extra_inputs['tuning_log']} is stale: {reason}\nRenew it with: {command}"
        )
