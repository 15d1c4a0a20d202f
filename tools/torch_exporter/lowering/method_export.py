"""Turns one method of the captured graph into an nn.Module or an ExportedProgram."""

import re
from collections.abc import Callable, Mapping

import torch

from torch_artifacts.signature import Signature, TensorSpec
from torch_exporter.capture import guards
from torch_exporter.capture.flat_export import export_flat
from torch_exporter.capture.graph import Graph
from torch_exporter.lowering import complex_numbers


def attribute_names(graph: Graph) -> dict[str, str]:
    """Returns the name of the module attribute that holds each weight."""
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
    """Returns a module from the method's state and inputs to its outputs and new state.

    Passing state as arguments lets methods share state, and instances share code. With `in_place`,
    the module mutates the state instead, and returns a single output without a tuple. Any output
    that `interpreter` adds comes last. `weights` must have the traced strides, if those matter.
    """
    method, method_graph = signature.methods[name], graph.methods[name]
    attributes = attribute_names(graph)
    weight_names = [
        each for each in dict.fromkeys(method_graph.reads) if each and each not in method.state
    ]

    class Program(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
            state = dict(zip(method.state, tensors, strict=False))
            values = state | {each: getattr(self, attributes[each]) for each in weight_names}
            new_state, outputs = method_graph(values, tensors[len(state) :], interpreter)
            outputs, extra = outputs[: len(method.outputs)], outputs[len(method.outputs) :]
            if not in_place:
                returned = [*outputs, *(state | new_state).values()]
                in_layouts = (
                    each.contiguous(memory_format=memory_format(spec))
                    for spec, each in zip(result_specs(signature, name), returned, strict=True)
                )
                return (*in_layouts, *extra)
            # Copies come first, since a result may be a view of state that is about to change.
            # Compilers remove the copies that are not needed.
            outputs = [
                each.clone(memory_format=memory_format(spec))
                for spec, each in zip(method.outputs, outputs, strict=True)
            ]
            for each, value in [(each, value.clone()) for each, value in new_state.items()]:
                state[each].copy_(value)
            return (*outputs, *extra) if len(outputs + extra) != 1 else outputs[0]

    module = Program()
    for each in weight_names:
        module.register_parameter(attributes[each], torch.nn.Parameter(weights[each], False))
    return module


def export(
    module: torch.nn.Module, signature: Signature, name: str
) -> torch.export.ExportedProgram:
    """Exports a module from `module_for`, with the signature's dims as symbolic sizes."""
    return export_flat(module, argument_specs(signature, name), signature.dims)


def decomposed(
    module: torch.nn.Module,
    signature: Signature,
    name: str,
    decompose: Callable[[torch.export.ExportedProgram], torch.export.ExportedProgram],
) -> torch.export.ExportedProgram:
    """Exports and decomposes a module from `module_for`, leaving no complex numbers in it."""
    program = decompose(export(module, signature, name))
    if not complex_numbers.is_used_in(program.graph_module):
        return program
    guards.require_whole_range(
        program.graph_module, argument_specs(signature, name), signature.dims, "PyTorch"
    )
    return decompose(export(complex_numbers.as_real_module(program), signature, name))


def argument_specs(signature: Signature, name: str) -> list[TensorSpec]:
    """Returns the specs of what a module from `module_for` takes: state, then inputs."""
    method, state = signature.methods[name], {spec.name: spec for spec in signature.state}
    return [*(state[each] for each in method.state), *method.inputs]


def result_specs(signature: Signature, name: str) -> list[TensorSpec]:
    """Returns the specs of what it returns without `in_place`: outputs, then new state."""
    method = signature.methods[name]
    return [*method.outputs, *argument_specs(signature, name)[: len(method.state)]]


def memory_format(spec: TensorSpec) -> torch.memory_format:
    if spec.layout == "contiguous":
        return torch.contiguous_format
    return torch.channels_last if len(spec.shape) == 4 else torch.channels_last_3d
