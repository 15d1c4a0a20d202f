"""Gives a back end one method of the graph as an ordinary ExportedProgram."""

import re
from collections.abc import Mapping

import torch

from torch_artifacts.signature import Signature, TensorSpec
from torch_exporter.capture.flat_export import export_flat
from torch_exporter.capture.graph import Graph


def attribute_names(graph: Graph) -> dict[str, str]:
    """For each weight, the identifier that programs hold it under."""
    return {
        name: f"w{index}_{re.sub(r'[^A-Za-z0-9]', '_', name)}"
        for index, name in enumerate(graph.weights)
    }


def with_state_as_inputs(
    graph: Graph, signature: Signature, name: str, weights: Mapping[str, torch.Tensor]
) -> torch.export.ExportedProgram:
    """A program that takes the method's state, which it updates in place, and then its inputs.

    Methods that are compiled apart can thus share state, and instances can share code. The program
    returns its only output, or a tuple of them. `weights` must have the graph's strides, or the
    graph must not depend on them.
    """
    method, method_graph = signature.methods[name], graph.methods[name]
    attributes = attribute_names(graph)
    held = [each for each in dict.fromkeys(method_graph.reads) if each and each not in method.state]

    class Program(torch.nn.Module):
        def forward(self, *tensors: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
            state = dict(zip(method.state, tensors, strict=False))
            known = state | {each: getattr(self, attributes[each]) for each in held}
            new_state, outputs = method_graph(known, tensors[len(state) :])
            # Copies come first, since a result may be a view of state that is about to change.
            outputs = [_own_copy(*pair) for pair in zip(method.outputs, outputs, strict=True)]
            new_state = {each: value.clone() for each, value in new_state.items()}
            for each, value in new_state.items():
                state[each].copy_(value)
            return outputs[0] if len(outputs) == 1 else tuple(outputs)

    module = Program()
    for each in held:
        module.register_parameter(attributes[each], torch.nn.Parameter(weights[each], False))
    return export_flat(module, arguments(signature, name), signature.dims)


def arguments(signature: Signature, name: str) -> list[TensorSpec]:
    """What that program takes."""
    method, state = signature.methods[name], {spec.name: spec for spec in signature.state}
    return [*(state[each] for each in method.state), *method.inputs]


def _own_copy(spec: TensorSpec, output: torch.Tensor) -> torch.Tensor:
    """In the signature's layout. Compilers drop the copy where it changes nothing."""
    if spec.layout == "contiguous":
        return output.clone(memory_format=torch.contiguous_format)
    is_3d = output.dim() == 5
    return output.clone(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)
