"""Translates every method of a model into one module, with its arguments and results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torch_artifacts.signature import DTYPES, Signature, TensorSpec
from torch_exporter.backends.tvm import as_export_errors, decomposition, translation
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import while_doing
from torch_exporter.lowering import method_export, symbols
from torch_kernels import packing
from torch_kernels.ir import Buffer, Method, Value
from torch_kernels.ir.method import Call
from torch_kernels.ir.module import Module, Tensor
from torch_kernels.ir.schedules import Scheduler
from torch_kernels.ir.sizes import Ranges, equal
from torch_kernels.ir.values import Weight, channels_last
from torch_kernels.weight_plan import Step, WeightPlan


def translate_methods(
    graph: Graph, signature: Signature, scheduler: Scheduler
) -> tuple[Module, WeightPlan, dict[str, Any]]:
    """Returns the module, the weight plan, and the manifest's details of each method.

    A method's function takes state, inputs and weights, and returns outputs and state.
    """
    module, plan, details = Module(), WeightPlan(), {}
    for name in signature.methods:
        with while_doing(f"preparing '{name}' for TVM"):
            program = decomposition.decomposed(graph, signature, name)
        # The prefix avoids the names of kernels, and of the virtual machine's functions.
        function = f"method_{name}"
        with while_doing(f"translating '{name}' for TVM"), as_export_errors():
            lowered = _lower(graph, signature, name, program, plan, scheduler)
            weights = module.add(function, *lowered)
        details[name] = {"function": function, "weights": [str(each.step) for each in weights]}
    return module, plan, details


def _lower(
    graph: Graph,
    signature: Signature,
    name: str,
    program: ExportedProgram,
    plan: WeightPlan,
    scheduler: Scheduler,
) -> tuple[list[Tensor], list[Call], list[Tensor]]:
    """Returns a method's arguments, its kernel calls and its results."""
    declared = signature.methods[name]
    specs = method_export.argument_specs(signature, name)
    placeholders = program.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] for node in placeholders[len(placeholders) - len(specs) :]]
    shapes = [translation.result_of(each).shape for each in examples]
    ranges = symbols.ranges(program.graph_module, specs, signature.dims)
    method = Method(Ranges(ranges), plan, scheduler)
    given = [
        Value.allocate(DTYPES[spec.dtype], shape, _order(spec))
        for spec, shape in zip(specs, shapes, strict=True)
    ]
    arguments = [*_weights(method, graph, program), *given]
    results = translation.translate(method, program.graph_module, arguments)

    state = list(zip(specs, given[: len(declared.state)], strict=False))
    taken = {each.buffer for each in given}
    returned: list[Tensor] = []
    outputs = [(spec, None) for spec in declared.outputs]
    for value, (spec, before) in zip(results, outputs + state, strict=True):
        if value is not before:
            value = _unaliased(method, value, _order(spec), taken)
        taken.add(value.buffer)
        returned.append(_at_boundary(value, spec))
    return list(map(_at_boundary, given, specs)), method.calls, returned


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


def _unaliased(
    method: Method, value: Value, order: Sequence[int], taken: set[Buffer | None]
) -> Value:
    """Returns the value in a buffer that nothing else uses, since the caller may write to it."""
    buffer = value.buffer
    if (
        buffer
        and buffer not in taken
        and not isinstance(buffer, Weight)
        and value.is_dense(order)
        and equal(buffer.length, value.numel)
        and value.address([0] * value.rank) == 0
    ):
        return value
    return method.copy(value, order)
