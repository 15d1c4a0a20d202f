"""Stores the filters of the convolutions that oneDNN runs as channels-last, its quicker layout."""

from collections.abc import Mapping

import torch

from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.lowering.strides import memory_format_of, restore_format

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding, _aten.convolution.default)


def prepare(graph: Graph, specs: Mapping[str, WeightSpec]) -> dict[str, WeightSpec]:
    """Rewrites the graph in place, and returns channels_last specs for convolution weights."""
    new_specs = {}
    for name, uses in graph.uses_of_constants().items():
        spec = specs[name]
        is_weight = [user.target in _CONVOLUTIONS and user.args[1] is each for each, user in uses]
        if len(spec.shape) == 4 and all(is_weight):
            new_specs[name] = spec.channels_last()
            for _, convolution in uses:
                _keep_result_layout(convolution)
    for method in graph.methods.values():
        method.program.graph_module.recompile()
    return new_specs


def _keep_result_layout(convolution: torch.fx.Node) -> None:
    """Restores the layout that later views were traced for. Inductor optimizes the copy away."""
    strides = convolution.meta["val"].stride()
    if isinstance(strides[-1], int) and strides[-1] == 1:
        traced = memory_format_of(convolution.meta["val"])
        restore_format(convolution, traced, list(convolution.users))
