"""Joins the linear layers that share an input, such as a decoder's queries, keys and values.

For one token, a small matmul spends much of its time on starting threads and waiting for them.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.backends import keep_float
from torch_exporter.capture.graph import Graph, named_arguments, submodule_of

aten = torch.ops.aten


def fuse(graph: Graph, settings: Mapping[str, Any]) -> None:
    """Changes only a model with state. Any other gains more from each layer's own epilogue."""
    if not any(method.writes for method in graph.methods.values()):
        return
    uses = graph.uses_of_constants()
    names = {x: name for name, pairs in uses.items() for x, _ in pairs if len(x.users) == 1}
    siblings: dict[object, list[Node]] = collections.defaultdict(list)
    for method in graph.methods.values():
        for node in method.program.graph.find_nodes(op="call_function", target=aten.linear.default):
            x, weight, _ = named_arguments(node).values()
            if weight in names and weight is not x and weight.meta["val"].dim() == 2:
                siblings[x, keep_float.applies_to(settings, submodule_of(node))].append(node)

    def weights_of(layers: Sequence[Any]) -> list[str]:
        return [names[each.args[1]] for each in layers]

    joined = {layer: weights_of(layers) for layers in siblings.values() for layer in layers}
    # A weight that is also used in any other way would be stored twice.
    chosen = [
        layers
        for layers in siblings.values()
        if len(layers) > 1
        and all(joined.get(x) == joined[layers[0]] for y in weights_of(layers) for _, x in uses[y])
    ]
    for layers in chosen:
        _join(sorted(layers))


def _join(layers: Sequence[Node]) -> None:
    nodes = layers[0].graph
    inputs, weights, biases = zip(*(named_arguments(x).values() for x in layers), strict=True)
    with nodes.inserting_before(layers[0]):
        whole, start = nodes.call_function(_linear, (inputs[0], weights)), 0
    whole.meta = dict(layers[0].meta)
    for layer, weight, bias in zip(layers, weights, biases, strict=True):
        layer.target, layer.args, layer.kwargs = (
            _part,
            (whole, start, len(weight.meta["val"]), bias),
            {},
        )
        start += len(weight.meta["val"])


def _linear(x: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.nn.functional.linear(x, torch.cat(list(weights)))


def _part(whole: torch.Tensor, start: int, width: int, bias: torch.Tensor | None) -> torch.Tensor:
    part = whole[..., start : start + width]
    return (part if bias is None else part + bias).contiguous()
