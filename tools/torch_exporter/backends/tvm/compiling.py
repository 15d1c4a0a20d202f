"""The TvmCompile action: compiles the graph to a library. It never sees the weights' values."""

import json
from typing import Any

from torch_exporter.backends import CompileRequest
from torch_exporter.backends.tvm import as_export_errors
from torch_exporter.backends.tvm.linking import DETAILS, LIBRARY, WEIGHT_PLAN
from torch_exporter.backends.tvm.methods import fuse_operators, translate_methods
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import Gpus, cpu_level
from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.target import CpuTarget
from torch_kernels.ir.schedules import Options, Scheduler
from torch_kernels.ir.target import Target
from torch_kernels.quant.groups import grouped_words
from torch_kernels.quant.weights import int8_words, to_half
from torch_kernels.tuning.log import TuningLog
from torch_kernels.weight_plan import WeightPlan


@as_export_errors()
def compile(request: CompileRequest) -> Gpus | None:
    if not request.cpu:
        raise ExportError("TVM needs --cpu.")
    if request.is_for_gpu and (request.options or request.extra_inputs):
        raise ExportError("`options` and `tuning_log` are for the CPU. On CUDA, leave them out.")
    options, log = Options.parse(request.options, request.settings), _tuning_log(request)
    if log:
        _refuse_stale(request, log.target_mismatch([request.cpu, *request.other_cpus], options))
    tuned = log.schedules() if log else {}
    target, gpus = _target(request, cpu_target_named(request.cpu))
    scheduler = Scheduler(target, options, tuned)
    if not log or log.is_fused:
        fuse_operators(request.graph, request.settings)
    module, plan, details = translate_methods(
        request.graph, request.signature, scheduler, request.settings
    )
    if not request.is_for_debugging:
        _require_an_effect(options, plan)
    if log and not request.is_for_debugging:
        _refuse_stale(request, log.task_mismatch(scheduler.tasks))
    with while_doing("compiling with TVM"), as_export_errors():
        target.export(module, request.compiler, request.scratch, request.code / LIBRARY)
    (request.debug_files / "module.py").write_text(module.ir.script(), encoding="utf-8")

    used = {int(step) for method in details["methods"].values() for step in method["weights"]}
    (request.code / WEIGHT_PLAN).write_text(json.dumps(plan.to_json(used)))
    schedules = {"default": len(scheduler.tasks) - len(tuned), "tuned": len(tuned)}
    (request.code / DETAILS).write_text(json.dumps(details | {"schedules": schedules}))
    return gpus


def _require_an_effect(options: Options, plan: WeightPlan) -> None:
    """Raises if `precision` or `quantize` changes no weight, and would only loosen tolerances."""
    steps = {step.get("function") for step in plan.steps}
    quantizers: list[Any] = [grouped_words] + [int8_words] * (options.quantize == "int8")
    for attribute, wanted in (("precision", [to_half]), ("quantize", quantizers)):
        if getattr(options, attribute) and steps.isdisjoint(each.__name__ for each in wanted):
            raise ExportError(
                f"`{attribute}` would change nothing: no matmul or convolution with float32 "
                "weights is large enough, or `keep_float` names them all. Leave it out."
            )


def cpu_target_named(name: str) -> CpuTarget:
    level = cpu_level(name)
    llvm: dict[str, Any] = {"mtriple": f"{level.architecture}-linux-gnu", "mcpu": level.march}
    llvm |= {"mattr": level.llvm_attributes} if level.llvm_attributes else {}
    return CpuTarget(Cpu(name, level.lanes, level.registers, level.features, llvm))


def _target(request: CompileRequest, host: CpuTarget) -> tuple[Target, Gpus | None]:
    if request.cuda_archs is None:
        return host, None
    from torch_kernels.cuda.target import CudaTarget  # This import needs NVIDIA's wheels.

    target = CudaTarget(host, request.cuda_archs, request.debug_files / "kernels.cu")
    return target, Gpus(target.archs, later=True)


def _tuning_log(request: CompileRequest) -> TuningLog | None:
    """Returns the rule's log, unless it is for one of the artifact's other CPU levels."""
    path = request.extra_inputs.get("tuning_log")
    log = TuningLog.read(path) if path else None
    return None if log and log.cpu in request.other_cpus else log


def _refuse_stale(request: CompileRequest, reason: str | None) -> None:
    if reason:
        command = request.settings.get("tune_command", f"python -m {__package__}.tuning")
        raise ExportError(
            f"{request.extra_inputs['tuning_log']} is stale: {reason}\nRenew it with: {command}"
        )
