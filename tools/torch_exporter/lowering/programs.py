"""Gives a back end one method of the graph as an ordinary ExportedProgram."""

import re
from collections.abc import Mapping

import torch

from torch_artifacts.signature import Signature, TensorSpec
from torch_exporter.capture.files import Weights
from torch_exporter.capture.flat_export import export_flat
from torch_exporter.capture.graph import Graph


def attribute_names(graph: Graph) -> dict[str, str]:
    """For each weight, the identifier that programs hold it under."""
    return {
        name: f"w{index}_{re.sub(r'[^A-Za-z0-9]', '_', name)}"
        for index, name in enumerate(graph.weights)
    }


def module_for(
    graph: Graph,
    signature: Signature,
    name: str,
    weights: Mapping[str, torch.Tensor],
    *,
    in_place: bool = False,
    interpreter: type[torch.fx.Interpreter] = torch.fx.Interpreter,
) -> torch.nn.Module:
    """A module that takes the method's state and inputs, and returns its outputs and new state.

    Methods that are compiled apart can thus share state, and instances can share code. `in_place`
    updates the state instead, copies each output, and returns a single one bare. Any result that
    `interpreter` adds comes last.
    `weights` must have the graph's strides, or the graph must not depend on them.
    """
    method, method_graph = signature.methods[name], graph.methods[name]
    attributes = attribute_names(graph)
    held = [each for each in dict.fromkeys(method_graph.reads) if each and each not in method.state]

    class Program(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
            state = dict(zip(method.state, tensors, strict=False))
            known = state | {each: getattr(self, attributes[each]) for each in held}
            new_state, outputs = method_graph(known, tensors[len(state) :], interpreter)
            outputs, added = outputs[: len(method.outputs)], outputs[len(method.outputs) :]
            if not in_place:
                given = [*outputs, *(state | new_state).values()]
                laid_out = (
                    each.contiguous(memory_format=memory_format(spec))
                    for spec, each in zip(results(signature, name), given, strict=True)
                )
                return (*laid_out, *added)
            # Copies come first, since a result may be a view of state that is about to change.
            # Compilers drop those that change nothing.
            outputs = [
                each.clone(memory_format=memory_format(spec))
                for spec, each in zip(method.outputs, outputs, strict=True)
            ]
            for each, value in [(each, value.clone()) for each, value in new_state.items()]:
                state[each].copy_(value)
            return (*outputs, *added) if len(outputs + added) != 1 else outputs[0]

    module = Program()
    for each in held:
        module.register_parameter(attributes[each], torch.nn.Parameter(weights[each], False))
    return module


def export(
    module: torch.nn.Module, signature: Signature, name: str
) -> torch.export.ExportedProgram:
    return export_flat(module, arguments(signature, name), signature.dims)


def arguments(signature: Signature, name: str) -> list[TensorSpec]:
    """What that module takes."""
    method, state = signature.methods[name], {spec.name: spec for spec in signature.state}
    return [*(state[each] for each in method.state), *method.inputs]


def results(signature: Signature, name: str) -> list[TensorSpec]:
    """What it returns, unless it works in place."""
    method = signature.methods[name]
    return [*method.outputs, *arguments(signature, name)[: len(method.state)]]


def weights_as_traced(graph: Graph, weights: Weights) -> dict[str, torch.Tensor]:
    """Copies, with the graph's strides."""
    return {name: spec.empty().copy_(weights[name]) for name, spec in graph.weights.items()}


def memory_format(spec: TensorSpec) -> torch.memory_format:
    if spec.layout == "contiguous":
        return torch.contiguous_format
    return torch.channels_last if len(spec.shape) == 4 else torch.channels_last_3d
