"""Translates every method of a model into one module."""

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch.export.graph_signature import InputKind

from torch_artifacts.signature import DTYPES, Signature, TensorSpec
from torch_exporter.backends.tvm import decomposition, packing, translation
from torch_exporter.backends.tvm.codegen.kernel import Buffer
from torch_exporter.backends.tvm.codegen.method import Method, is_dense
from torch_exporter.backends.tvm.codegen.module import Module, Tensor
from torch_exporter.backends.tvm.codegen.sizes import Ranges, product, same
from torch_exporter.backends.tvm.codegen.values import Value, Weight, channels_last
from torch_exporter.backends.tvm.recipe import Recipe, Step
from torch_exporter.backends.tvm.schedules import Scheduler
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import while_doing
from torch_exporter.lowering import programs, symbols


@dataclasses.dataclass(frozen=True)
class Function:
    """Takes a method's state, inputs and weights. Returns its outputs and that state."""

    name: str
    weights: Sequence[Weight]


class Library:
    def __init__(self, graph: Graph, signature: Signature) -> None:
        self._graph, self._signature = graph, signature
        self._programs = {}
        for name in signature.methods:
            with while_doing(f"preparing '{name}' for TVM"):
                self._programs[name] = decomposition.decomposed(graph, signature, name)

    def translate(self, scheduler: Scheduler) -> tuple[Module, Recipe, Mapping[str, Function]]:
        module, recipe, functions = Module(), Recipe(), {}
        for name in self._programs:
            # Apart from the names of kernels, and of the virtual machine's own functions.
            function = f"method_{name}"
            with while_doing(f"translating '{name}' for TVM"):
                weights = self._add(module, function, name, recipe, scheduler)
            functions[name] = Function(function, weights)
        return module, recipe, functions

    def _add(
        self, module: Module, function: str, name: str, recipe: Recipe, scheduler: Scheduler
    ) -> list[Weight]:
        program, signature = self._programs[name], self._signature.methods[name]
        specs = programs.arguments(self._signature, name)
        placeholders = program.graph.find_nodes(op="placeholder")
        examples = [node.meta["val"] for node in placeholders[len(placeholders) - len(specs) :]]
        shapes = [translation.result_of(each).shape for each in examples]
        ranges = symbols.ranges(program.graph_module, specs, self._signature.dims)
        method = Method(Ranges(ranges), recipe, scheduler)
        given = [
            Value.stored(Buffer(DTYPES[spec.dtype], product(shape)), shape, _order(spec))
            for spec, shape in zip(specs, shapes, strict=True)
        ]
        results = translation.translate(
            method, program.graph_module, [*self._weights(method, program), *given]
        )

        state = list(zip(specs, given[: len(signature.state)], strict=False))
        taken = {each.buffer for each in given}
        returned: list[Tensor] = []
        outputs = [(spec, None) for spec in signature.outputs]
        for value, (spec, before) in zip(results, outputs + state, strict=True):
            if value is not before:
                value = _on_its_own(method, value, _order(spec), taken)
            taken.add(value.buffer)
            returned.append(_at_boundary(value, spec))
        arguments = list(map(_at_boundary, given, specs))
        return module.add(function, arguments, method.calls, returned)

    def _weights(self, method: Method, program: torch.export.ExportedProgram) -> list[Value | None]:
        names = {held: name for name, held in programs.attribute_names(self._graph).items()}
        steps: list[Step | None] = []
        for spec in program.graph_signature.input_specs:
            if spec.target in names:
                weight = self._graph.weights[names[spec.target]]
                steps.append(
                    method.recipe.read(
                        names[spec.target], weight.shape, getattr(torch, weight.dtype)
                    )
                )
            elif spec.kind is InputKind.TOKEN:
                steps.append(None)  # It orders operators with side effects, which we refuse.
            elif spec.kind is not InputKind.USER_INPUT:
                # A decomposition made this one.
                constant = program.constants[spec.target or ""]
                assert isinstance(constant, torch.Tensor)
                steps.append(
                    method.recipe.apply(packing.literal, constant.tolist(), constant.dtype)
                )
        return [method.weight(step) if step else None for step in steps]


def _order(spec: TensorSpec) -> Sequence[int]:
    rank = len(spec.shape)
    return channels_last(rank) if spec.layout == "channels_last" else range(rank)


def _at_boundary(value: Value, spec: TensorSpec) -> Tensor:
    """TVM's tensors have no strides, so a channels_last one has its axes in memory's order."""
    assert value.buffer
    return value.buffer, [value.shape[axis] for axis in _order(spec)]


def _on_its_own(
    method: Method, value: Value, order: Sequence[int], taken: set[Buffer | None]
) -> Value:
    """In memory that nothing else holds, since the caller may change it."""
    buffer = value.buffer
    if (
        buffer
        and buffer not in taken
        and not isinstance(buffer, Weight)
        and is_dense(value, order)
        and same(buffer.length, value.numel)
        and value.address([0] * value.rank) == 0
    ):
        return value
    return method.copy(value, order)
