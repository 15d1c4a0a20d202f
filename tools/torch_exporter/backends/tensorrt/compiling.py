"""The TrtCompile action. TensorRT builds the weights into its engines."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.signature import Dim
from torch_exporter import torchscript_files
from torch_exporter.backends import CompileRequest, build_gpu, precision, programs, symbols, trial
from torch_exporter.backends.tensorrt import engines, library, partitioning, scripting
from torch_exporter.backends.tensorrt.layout import ARTIFACT, DETAILS
from torch_exporter.backends.tensorrt.settings import Settings
from torch_exporter.capture import guards
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.lowering import resizing
from torch_exporter.lowering.rewriting import Rewriting


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A method that takes state and inputs, and gives outputs and the new state."""

    module: torch.fx.GraphModule
    symbols: Mapping[Any, Dim]
    engine_parts: Sequence[str] = ()  # The children of a split module that become engines.


class _Resizing(Rewriting):
    """Replaces no more than this, since TensorRT has layers of its own for the rest."""

    rewrites = dict.fromkeys(
        [x for x in resizing.REWRITES if x._overloadname == "vec"], resizing.if_fractional
    )


def compile(request: CompileRequest) -> None:
    settings = Settings.of(request)
    if (settings.tensorrt == "rtx") != library.IS_RTX:
        raise ExportError(f"`tensorrt` is '{settings.tensorrt}', but {library.NAME} is installed.")
    if settings.tensorrt == "classic":
        build_gpu.require_match(request, "Classic TensorRT")
    converting = library.settings(
        workspace_size=settings.workspace_size or 0,
        hardware_compatible=settings.hardware_compatible,
        **request.options,
    )
    methods = lower(request, settings, converting)
    build = _build_engine if settings.require_full_compilation else _build_script
    details = {
        "format": "engine" if settings.require_full_compilation else "torchscript",
        "plan_field": library.PLAN_FIELD,
        "methods": build(request, methods, converting),
    }
    (request.code / DETAILS).write_text(
        json.dumps({"details": details, "versions": library.VERSIONS})
    )


def lower(request: CompileRequest, settings: Settings, converting: Any) -> dict[str, Lowered]:
    """All that comes before TensorRT. The result still runs on the CPU, and is tried there."""
    graph, signature = request.graph, request.signature
    if not request.weights:
        raise ExportError("TensorRT needs --weights.")
    if settings.require_full_compilation and len(signature.methods) > 1:
        raise ExportError(
            f"An .engine holds one method, but the model has {', '.join(signature.methods)}. "
            "Choose one with `methods`, or set `require_full_compilation = False`."
        )
    precision.require_an_effect(request)
    weights, half = programs.weights_as_traced(graph, request.weights), settings.precision
    precision.require_fit(request.weights, precision.weights_in_products(graph, half))
    methods = {}
    for name in signature.methods:
        interpreter, specs = (
            precision.interpreter_for(half, _Resizing),
            programs.arguments(signature, name),
        )
        with while_doing(f"lowering '{name}' for TensorRT"), guards.not_from_convolutions():
            module = programs.module_for(graph, signature, name, weights, interpreter=interpreter)
            module = library.lower(programs.export(module, signature, name), converting)
        symbols.require_every_size(module, specs, signature.dims, "torch_tensorrt")
        methods[name] = Lowered(module, symbols.ranges(module, specs, signature.dims))

    partitioning.require_known_names((each.module for each in methods.values()), settings)
    for name, each in methods.items():
        if settings.require_full_compilation:
            partitioning.require_all_converted(each.module, each.symbols)
        else:
            with while_doing(f"splitting '{name}' between TensorRT and torch"):
                split, parts = partitioning.split(each.module, settings, each.symbols)
            methods[name] = Lowered(split, each.symbols, parts)
        (request.debug_files / f"{name}.py").write_text(methods[name].module.print_readable(False))
    if not settings.require_full_compilation and not any(x.engine_parts for x in methods.values()):
        raise ExportError(
            f"Nothing would run in TensorRT: no {settings.smallest_engine} operators in a row can "
            "go there. Lower `min_block_size`, keep less in torch, or use another back end."
        )

    def run(name: str, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        return torch.utils._pytree.tree_leaves(methods[name].module(*arguments))

    with while_doing("running the graph that torch_tensorrt made"), torch.no_grad():
        if problem := trial.disagreement(request, weights, run):
            raise ExportError(f"After lowering for TensorRT, {problem}")
    return methods


def _build_engine(request: CompileRequest, methods: Mapping[str, Lowered], converting: Any) -> Any:
    ((name, lowered),) = methods.items()
    method = request.signature.methods[name]
    names = [f"state.{piece}" for piece in method.state]
    names += [spec.name for spec in (*method.inputs, *method.outputs)]
    names += [f"new_state.{piece}" for piece in method.state]
    with while_doing(f"converting '{name}' for TensorRT"):
        engine = engines.build(
            lowered.module, names, lowered.symbols, converting, request.cuda_archs
        )
    (request.code / ARTIFACT).write_bytes(engine.plan)
    return {
        name: {
            "engines": [_described(engine, lowered.module) | {"fields": engine.fields}],
            "torch": {},
        }
    }


def _build_script(request: CompileRequest, methods: Mapping[str, Lowered], converting: Any) -> Any:
    modules: list[torch.fx.GraphModule] = []
    report = {}
    for name, lowered in methods.items():
        calls, described = {}, []
        in_torch: dict[str, Any] = dict(lowered.module.named_children())
        for part in lowered.engine_parts:
            module = in_torch.pop(part)
            taken, given = engines.examples_of(module)
            names = [f"input{n}" for n in range(len(taken))] + [
                f"output{n}" for n in range(len(given))
            ]
            with while_doing(f"converting '{name}' for TensorRT"):
                engine = engines.build(
                    module, names, lowered.symbols, converting, request.cuda_archs
                )
            calls[part] = scripting.EngineCall(engine)
            described.append(_described(engine, module))
        report[name] = {
            "module": f"method{len(modules)}",
            "engines": described,
            "torch": partitioning.count_operators(in_torch.values()),
        }
        with while_doing(f"scripting the parts of '{name}' that stay in torch"):
            modules.append(scripting.method_module(lowered.module, calls))
    with while_doing("scripting the parts that stay in torch"):
        torchscript_files.save(scripting.script(modules), request.code / ARTIFACT)
    return report


def _described(engine: engines.Engine, module: torch.fx.GraphModule) -> dict[str, Any]:
    operators = partitioning.count_operators([module])
    return {"inputs": engine.inputs, "outputs": engine.outputs, "operators": operators}
