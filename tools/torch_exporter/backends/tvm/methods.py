"""Translates every method of a model into one module, with its arguments and results."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torch_artifacts.signature import Signature, TensorSpec
from torch_artifacts.tensors import DTYPES
from torch_exporter.backends import keep_float
from torch_exporter.backends.tvm import (
    as_export_errors,
    decomposition,
    projections,
    softmax_attention,
    translation,
)
from torch_exporter.blockers import Blocked, Blocker
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import while_doing
from torch_exporter.lowering import method_export, symbols
from torch_exporter.lowering.state_writes import as_row_scatters
from torch_kernels import packing
from torch_kernels.ir import Method, Value
from torch_kernels.ir.in_place import InPlace, update_in_place
from torch_kernels.ir.module import Module, Tensor
from torch_kernels.ir.schedules import Scheduler
from torch_kernels.ir.sizes import Ranges, symbols_in
from torch_kernels.ir.values import Weight, channels_last
from torch_kernels.tied_weights import Panels, find_panels
from torch_kernels.weight_plan import Step, WeightPlan


def fuse_operators(graph: Graph, settings: Mapping[str, Any]) -> None:
    softmax_attention.fuse(graph)
    projections.fuse(graph, settings)


def translate_methods(
    graph: Graph, signature: Signature, scheduler: Scheduler, settings: Mapping[str, Any]
) -> tuple[Module, WeightPlan, dict[str, Any]]:
    """Returns the module, the weight plan, and the manifest's details of the methods.

    A method's function takes state, inputs and weights, and returns outputs and state.
    """
    as_row_scatters(graph)
    programs, plan = {}, WeightPlan()
    for name in signature.methods:
        with while_doing(f"preparing '{name}' for TVM"):
            programs[name] = decomposition.decomposed(graph, signature, name)

    def lower_all(tied: Mapping[int, Panels]) -> dict[str, _Lowered]:
        scheduler.tasks.clear()
        lowered, blockers = {}, list[Blocker]()
        for name, program in programs.items():
            specs = method_export.argument_specs(signature, name)
            ranges = symbols.ranges(program.graph_module, specs, signature.dims)
            method = Method(Ranges(ranges), plan, scheduler, tied)
            method.keeps_float = functools.partial(keep_float.applies_to, settings)
            with while_doing(f"translating '{name}' for TVM"), as_export_errors():
                lowered[name] = _lower(method, graph, signature, name, program)
            blockers += method.blockers
        if blockers:
            raise Blocked("TVM lacks these operators", blockers)
        return lowered

    # Only lowering shows which weights are packed, and by then the lookups have been written.
    lowered = lower_all({})
    inputs = (x for each in lowered.values() for call in each.kernels.calls for x in call.inputs)
    if tied := find_panels(plan, {x.step for x in inputs if isinstance(x, Weight)}):
        lowered = lower_all(tied)

    module, methods = Module(), {}
    for name, each in lowered.items():
        # The prefix avoids the names of kernels, and of the virtual machine's functions.
        function, kernels = f"method_{name}", each.kernels
        with while_doing(f"translating '{name}' for TVM"), as_export_errors():
            used = module.add(function, each.arguments, kernels, each.results)
        methods[name] = {"function": function, "weights": [str(weight.step) for weight in used]}
    needs_recovery = any(each.kernels.may_fail_after_writing for each in lowered.values())
    return module, plan, {"methods": methods, "needs_recovery": needs_recovery}


@dataclasses.dataclass(frozen=True)
class _Lowered:
    arguments: list[Tensor]
    kernels: InPlace
    results: list[Tensor]


def _lower(
    method: Method, graph: Graph, signature: Signature, name: str, program: ExportedProgram
) -> _Lowered:
    specs = method_export.argument_specs(signature, name)
    placeholders = program.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] for node in placeholders[len(placeholders) - len(specs) :]]
    given = [
        Value.allocate(DTYPES[spec.dtype], translation.result_of(example).shape, _order(spec))
        for spec, example in zip(specs, examples, strict=True)
    ]
    arguments = list(map(_at_boundary, given, specs))
    state = given[: len(signature.methods[name].state)]
    method.state.update(each.buffer for each in state)
    weights = _weights(method, graph, program)
    values = translation.translate(method, program.graph_module, [*weights, *given])

    if method.blockers:
        return _Lowered([], InPlace([], {}, False), [])

    # New state goes first, so that an output which is the same tensor is the one to be copied.
    result_specs, taken = method_export.result_specs(signature, name), {x.buffer for x in given}
    before = [*[None] * (len(values) - len(state)), *state]  # Each result's old value, if state.
    for index in reversed(range(len(values))):
        if values[index] is not before[index]:
            values[index] = method.unaliased(values[index], _order(result_specs[index]), taken)
        taken.add(values[index].buffer)
    results = list(map(_at_boundary, values, result_specs))
    buffers = [buffer for buffer, _ in results]
    new_state = {
        old.buffer: new for old, new in zip(before, buffers, strict=True) if old and old.buffer
    }
    kernels = update_in_place(
        method.calls,
        [*buffers, *symbols_in(*(x for each in values for x in each.shape))],
        new_state,
    )
    # If some state is written in place, all must be, or an interrupted caller would keep only that.
    for index, old in enumerate(before if kernels.buffers else ()):
        if old and old is not values[index] and buffers[index] not in kernels.buffers:
            kernels.calls.append(method.overwrite(old, values[index]))
            results[index] = _at_boundary(old, result_specs[index])
    return _Lowered(arguments, kernels, results)


def _weights(method: Method, graph: Graph, program: ExportedProgram) -> list[Value | None]:
    """Returns a value for each of the program's inputs that the caller does not pass."""
    names = {held: name for name, held in method_export.attribute_names(graph).items()}
    plan = method.weight_plan
    steps: list[Step | None] = []
    for spec in program.graph_signature.input_specs:
        if name := names.get(spec.target or ""):
            weight = graph.weights[name]
            steps.append(plan.read(name, weight.shape, getattr(torch, weight.dtype)))
        elif spec.kind is InputKind.TOKEN:
            steps.append(None)  # A token orders operators with side effects, which we refuse.
        elif spec.kind is not InputKind.USER_INPUT:
            # A decomposition made this constant.
            constant = program.constants[spec.target or ""]
            assert isinstance(constant, torch.Tensor)
            steps.append(plan.apply(packing.literal, constant.tolist(), constant.dtype))
    return [method.weight(step) if step else None for step in steps]


def _order(spec: TensorSpec) -> Sequence[int]:
    rank = len(spec.shape)
    return channels_last(rank) if spec.layout == "channels_last" else range(rank)


def _at_boundary(value: Value, spec: TensorSpec) -> Tensor:
    """Returns the buffer, and the shape in memory order, since TVM's tensors have no strides."""
    assert value.buffer
    return value.buffer, [value.shape[axis] for axis in _order(spec)]
