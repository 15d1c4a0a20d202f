"""Stores convolution weights as oneDNN wants them. Inductor would convert them on every call."""

import dataclasses

import torch

from torch_exporter.capture.graph import Graph, WeightSpec

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding, _aten.convolution.default)


def convert(graph: Graph) -> dict[str, WeightSpec]:
    """Rewrites the graph in place, and returns the new specs of the weights that it moved."""
    users: dict[str, list[tuple[torch.fx.Node, torch.fx.Node]]] = {}
    for method in graph.methods.values():
        placeholders = method.program.graph.find_nodes(op="placeholder")
        for name, weight in zip(method.reads, placeholders, strict=False):
            if name:
                users.setdefault(name, []).extend((weight, user) for user in weight.users)

    moved = {}
    for name, uses in users.items():
        spec = graph.weights[name]
        is_filter = [user.target in _CONVOLUTIONS and user.args[1] is each for each, user in uses]
        if len(spec.shape) == 4 and is_filter and all(is_filter):
            layout = torch.empty(spec.shape, device="meta", memory_format=torch.channels_last)
            moved[name] = dataclasses.replace(spec, strides=list(layout.stride()))
            for _, convolution in uses:
                _keep_result_layout(convolution)
    for method in graph.methods.values():
        method.program.graph_module.recompile()
    return moved


def _keep_result_layout(convolution: torch.fx.Node) -> None:
    """Later views were traced for it. Inductor picks layouts by itself, and makes no such copy."""
    strides = convolution.meta["val"].stride()
    if isinstance(strides[-1], int) and strides[-1] == 1:
        with convolution.graph.inserting_after(convolution):
            restored = convolution.graph.call_function(_aten.contiguous.default, (convolution,))
        convolution.replace_all_uses_with(restored, lambda user: user is not restored)
