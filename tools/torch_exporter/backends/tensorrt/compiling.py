"""Lowers each method and builds its engines, with the weights built in."""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.signature import Dim
from torch_exporter import torchscript_files
from torch_exporter.backends import CompileRequest, sanity_check
from torch_exporter.backends.tensorrt import engines, partitioning, scripting, torch_trt
from torch_exporter.backends.tensorrt.architectures import gpus_for_classic, gpus_for_rtx
from torch_exporter.backends.tensorrt.linking import ARTIFACT, DETAILS
from torch_exporter.backends.tensorrt.settings import Settings
from torch_exporter.capture import guards
from torch_exporter.capture.graph import all_nodes
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.hardware import Gpus
from torch_exporter.lowering import (
    index_checks,
    loops,
    method_export,
    precision,
    resizing,
    symbols,
)
from torch_exporter.lowering.rewriting import VIEWS_AS_RESHAPES, RewritingInterpreter

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A method that takes state and inputs, and returns outputs and the new state."""

    module: torch.fx.GraphModule
    symbols: Mapping[Any, Dim]  # The range of each symbolic size.
    flags_bad_index: bool  # Whether an extra output says if an index was out of range.
    engine_names: Sequence[str] = ()  # The children of a split module that become engines.


class _Rewriting(RewritingInterpreter):
    """Leaves all but fractional resizes alone, since TensorRT has its own layers for them."""

    rewrites: Mapping[Any, Any] = {
        **{
            x: resizing.rewrite_if_fractional for x in resizing.REWRITES if x._overloadname == "vec"
        },
        **loops.SCANS_AS_WHILE_LOOPS,
        **VIEWS_AS_RESHAPES,
    }


def compile(request: CompileRequest) -> Gpus:
    settings = Settings.of(request)
    while True:
        try:
            return _compile(request, settings)
        except torch_trt.ConversionError as error:
            in_torch = settings.torch_executed_ops
            if settings.require_full_compilation or error.operator in (None, *in_torch):
                raise
            in_torch = [*in_torch, str(error.operator)]
            settings = dataclasses.replace(settings, torch_executed_ops=in_torch)
        except engines.BuilderError:
            # TensorRT's attention layer is what its builder most often fails on.
            graphs = (each.program.graph_module for each in request.graph.methods.values())
            has_attention = any(x.target is _ATTENTION for each in graphs for x in all_nodes(each))
            if "decompose_attention" in request.options or not has_attention:
                raise
            options = {**request.options, "decompose_attention": True}
            request = dataclasses.replace(request, options=options)


def _compile(request: CompileRequest, settings: Settings) -> Gpus:
    if (settings.tensorrt == "rtx") != torch_trt.IS_RTX:
        raise ExportError(f"`tensorrt` is {settings.tensorrt}, but {torch_trt.NAME} is installed.")
    gpus = gpus_for_classic(request) if settings.tensorrt == "classic" else None
    trt_settings = torch_trt.settings(
        workspace_size=settings.workspace_size or 0,
        hardware_compatible=bool(gpus and gpus.later),
        disable_tf32=settings.precision != "tf32",
        **request.options,
    )
    methods = lower(request, settings, trt_settings)
    is_engine = settings.require_full_compilation
    parts = (x.module.get_submodule(name) for x in methods.values() for name in x.engine_names)
    modules: Any = [each.module for each in methods.values()] if is_engine else parts
    gpus = gpus or gpus_for_rtx(request, modules)
    build = _build_engine if is_engine else _build_script
    details = {
        "format": "engine" if is_engine else "torchscript",
        "plan_field": torch_trt.PLAN_FIELD,
        "methods": build(request, methods, trt_settings, gpus),
        # TorchScript raises the error by itself.
        "flags_bad_index": [name for name, x in methods.items() if x.flags_bad_index and is_engine],
        "tf32": settings.precision == "tf32",
    }
    compiled = {"details": details, "versions": torch_trt.VERSIONS}
    (request.code / DETAILS).write_text(json.dumps(compiled))
    return gpus


def lower(request: CompileRequest, settings: Settings, trt_settings: Any) -> dict[str, Lowered]:
    """Returns each method lowered and partitioned, and checks it on the CPU. Builds no engine."""
    graph, signature = request.graph, request.signature
    if settings.require_full_compilation and len(signature.methods) > 1:
        raise ExportError(
            f"An .engine holds one method, but the model has {', '.join(signature.methods)}. "
            "Choose one with `methods`, or set `require_full_compilation = False`."
        )
    weights, half = precision.checked_weights(request), precision.half_dtype(request)
    autocast, methods = precision.interpreter_for(half, _Rewriting), {}
    decompose = functools.partial(torch_trt.decompose, settings=trt_settings)
    for name in signature.methods:
        specs, method = method_export.argument_specs(signature, name), graph.methods[name]
        interpreter = index_checks.interpreter_for(method, autocast)
        with while_doing(f"lowering '{name}' for TensorRT"), guards.suppressed_in_convolutions():
            module = method_export.module_for(
                graph, signature, name, weights, interpreter=interpreter
            )
            program = method_export.decomposed(module, signature, name, decompose)
            module = torch_trt.lower(program, trt_settings)
        symbols.require_every_size(module, specs, signature.dims, "torch_tensorrt")
        ranges = symbols.ranges(module, specs, signature.dims)
        methods[name] = Lowered(module, ranges, index_checks.takes_indices(method))

    partitioning.require_known_names((each.module for each in methods.values()), settings)
    for name, each in methods.items():
        if settings.require_full_compilation:
            partitioning.require_all_converted(each.module, each.symbols)
        else:
            with while_doing(f"splitting '{name}' between TensorRT and torch"):
                split, parts = partitioning.split(each.module, settings, each.symbols)
            methods[name] = dataclasses.replace(each, module=split, engine_names=parts)
        (request.debug_files / f"{name}.py").write_text(methods[name].module.print_readable(False))
    if not settings.require_full_compilation and not any(x.engine_names for x in methods.values()):
        raise ExportError(
            f"Nothing would run in TensorRT: no {settings.block_size} consecutive operators "
            "are supported. Lower `min_block_size`, keep less in torch, or use another back end."
        )

    def run(name: str, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        results = torch.utils._pytree.tree_leaves(methods[name].module(*arguments))
        return results[: len(method_export.result_specs(signature, name))]

    with while_doing("running the graph that torch_tensorrt made"), torch.no_grad():
        if problem := sanity_check.find_mismatch(request, weights, run):
            raise ExportError(f"After lowering for TensorRT, {problem}")
    return methods


def _build_engine(
    request: CompileRequest, methods: Mapping[str, Lowered], trt_settings: Any, gpus: Gpus
) -> Any:
    ((name, lowered),) = methods.items()
    method = request.signature.methods[name]
    names = [f"state.{each}" for each in method.state]
    names += [spec.name for spec in (*method.inputs, *method.outputs)]
    names += [f"new_state.{each}" for each in method.state]
    names += ["has_bad_index"] if lowered.flags_bad_index else []
    with while_doing(f"converting '{name}' for TensorRT"):
        engine = engines.build(lowered.module, names, lowered.symbols, trt_settings, gpus.archs)
    (request.code / ARTIFACT).write_bytes(engine.plan)
    described = _describe(engine, lowered.module) | {"fields": engine.fields}
    return {name: {"engines": [described], "torch": {}}}


def _build_script(
    request: CompileRequest, methods: Mapping[str, Lowered], trt_settings: Any, gpus: Gpus
) -> Any:
    modules: list[torch.fx.GraphModule] = []
    report = {}
    for name, lowered in methods.items():
        calls, described = {}, []
        in_torch: dict[str, Any] = dict(lowered.module.named_children())
        for part in lowered.engine_names:
            module = in_torch.pop(part)
            example_inputs, example_outputs = engines.example_values(module)
            names = [f"input{n}" for n in range(len(example_inputs))]
            names += [f"output{n}" for n in range(len(example_outputs))]
            with while_doing(f"converting '{name}' for TensorRT"):
                engine = engines.build(module, names, lowered.symbols, trt_settings, gpus.archs)
            calls[part] = scripting.EngineCall(engine)
            described.append(_describe(engine, module))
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


def _describe(engine: engines.Engine, module: torch.fx.GraphModule) -> dict[str, Any]:
    operators = partitioning.count_operators([module])
    return {"inputs": engine.inputs, "outputs": engine.outputs, "operators": operators}
