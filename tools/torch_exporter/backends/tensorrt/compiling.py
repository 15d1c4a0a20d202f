"""The TrtCompile action. TensorRT builds the weights into its engines."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.signature import Dim
from torch_exporter import torchscript_files
from torch_exporter.backends import CompileRequest, trial
from torch_exporter.backends.tensorrt import (
    architectures,
    engines,
    library,
    partitioning,
    scripting,
)
from torch_exporter.backends.tensorrt.layout import ARTIFACT, DETAILS
from torch_exporter.backends.tensorrt.settings import Settings
from torch_exporter.capture import guards
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import Gpus
from torch_exporter.lowering import index_checks, precision, programs, resizing, symbols
from torch_exporter.lowering.rewriting import Rewriting


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A method that takes state and inputs, and gives outputs and the new state."""

    module: torch.fx.GraphModule
    symbols: Mapping[Any, Dim]
    flags_bad_index: bool  # Whether one more result says if an index was out of range.
    engine_parts: Sequence[str] = ()  # The children of a split module that become engines.

    def engines(self, settings: Settings) -> list[Any]:
        parts = [self.module.get_submodule(name) for name in self.engine_parts]
        return [self.module] if settings.require_full_compilation else parts


class _Resizing(Rewriting):
    """Replaces no more than this, since TensorRT has layers of its own for the rest."""

    rewrites = dict.fromkeys(
        [x for x in resizing.REWRITES if x._overloadname == "vec"], resizing.if_fractional
    )


def compile(request: CompileRequest) -> Gpus:
    settings = Settings.of(request)
    if (settings.tensorrt == "rtx") != library.IS_RTX:
        raise ExportError(f"`tensorrt` is '{settings.tensorrt}', but {library.NAME} is installed.")
    gpus = architectures.for_classic(request) if settings.tensorrt == "classic" else None
    converting = library.settings(
        workspace_size=settings.workspace_size or 0,
        hardware_compatible=bool(gpus and gpus.later),
        disable_tf32=settings.precision != "tf32",
        **request.options,
    )
    methods = lower(request, settings, converting)
    gpus = gpus or architectures.for_rtx(
        request, (engine for each in methods.values() for engine in each.engines(settings))
    )
    build = _build_engine if settings.require_full_compilation else _build_script
    details = {
        "format": "engine" if settings.require_full_compilation else "torchscript",
        "plan_field": library.PLAN_FIELD,
        "methods": build(request, methods, converting, gpus),
        # TorchScript raises the error by itself.
        "flags_bad_index": [
            name
            for name, each in methods.items()
            if each.flags_bad_index and settings.require_full_compilation
        ],
        "tf32": settings.precision == "tf32",
    }
    (request.code / DETAILS).write_text(
        json.dumps({"details": details, "versions": library.VERSIONS})
    )
    return gpus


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
    weights, half = programs.weights_as_traced(graph, request.weights), precision.half_type(request)
    precision.require_fit(request.weights, precision.weights_in_products(graph, half))
    methods = {}
    for name in signature.methods:
        specs, method = programs.arguments(signature, name), graph.methods[name]
        interpreter = index_checks.interpreter_for(
            method, precision.interpreter_for(half, _Resizing)
        )
        with while_doing(f"lowering '{name}' for TensorRT"), guards.not_from_convolutions():
            module = programs.module_for(graph, signature, name, weights, interpreter=interpreter)
            module = library.lower(programs.export(module, signature, name), converting)
        symbols.require_every_size(module, specs, signature.dims, "torch_tensorrt")
        ranges = symbols.ranges(module, specs, signature.dims)
        methods[name] = Lowered(module, ranges, index_checks.are_needed(method))

    partitioning.require_known_names((each.module for each in methods.values()), settings)
    for name, each in methods.items():
        if settings.require_full_compilation:
            partitioning.require_all_converted(each.module, each.symbols)
        else:
            with while_doing(f"splitting '{name}' between TensorRT and torch"):
                split, parts = partitioning.split(each.module, settings, each.symbols)
            methods[name] = dataclasses.replace(each, module=split, engine_parts=parts)
        (request.debug_files / f"{name}.py").write_text(methods[name].module.print_readable(False))
    if not settings.require_full_compilation and not any(x.engine_parts for x in methods.values()):
        raise ExportError(
            f"Nothing would run in TensorRT: no {settings.smallest_engine} operators in a row can "
            "go there. Lower `min_block_size`, keep less in torch, or use another back end."
        )

    def run(name: str, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        results = torch.utils._pytree.tree_leaves(methods[name].module(*arguments))
        return results[: len(programs.results(signature, name))]

    with while_doing("running the graph that torch_tensorrt made"), torch.no_grad():
        if problem := trial.disagreement(request, weights, run):
            raise ExportError(f"After lowering for TensorRT, {problem}")
    return methods


def _build_engine(
    request: CompileRequest, methods: Mapping[str, Lowered], converting: Any, gpus: Gpus
) -> Any:
    ((name, lowered),) = methods.items()
    method = request.signature.methods[name]
    names = [f"state.{piece}" for piece in method.state]
    names += [spec.name for spec in (*method.inputs, *method.outputs)]
    names += [f"new_state.{piece}" for piece in method.state]
    names += ["has_bad_index"] if lowered.flags_bad_index else []
    with while_doing(f"converting '{name}' for TensorRT"):
        engine = engines.build(lowered.module, names, lowered.symbols, converting, gpus.archs)
    (request.code / ARTIFACT).write_bytes(engine.plan)
    return {
        name: {
            "engines": [_described(engine, lowered.module) | {"fields": engine.fields}],
            "torch": {},
        }
    }


def _build_script(
    request: CompileRequest, methods: Mapping[str, Lowered], converting: Any, gpus: Gpus
) -> Any:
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
                engine = engines.build(module, names, lowered.symbols, converting, gpus.archs)
            calls[part] = scripting.EngineCall(engine)
            described.append(_described(engine, module))
        report[name] = {
            "module": f"method{len(modules)}",
            "engines": described,
            "torch": partitioning.count_operators(in_torch.values()),
        }
        with while_doing(f"scripting the parts of '{name}' that stay in torch"):
            modules.append(scripting.method_module(lowered.module, calls, lowered.flags_bad_index))
    with while_doing("scripting the parts that stay in torch"):
        torchscript_files.save(scripting.script(modules), request.code / ARTIFACT)
    return report


def _described(engine: engines.Engine, module: torch.fx.GraphModule) -> dict[str, Any]:
    operators = partitioning.count_operators([module])
    return {"inputs": engine.inputs, "outputs": engine.outputs, "operators": operators}
