"""Keeps images channels_last between convolutions, which saves each convolution two copies."""

import operator

import torch
from torch.fx import Node

from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.lowering.strides import is_row_major, restore_format

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding)
# These, and pointwise operators, give the same values whatever the layout. Others may not.
_LAYOUT_AGNOSTIC = (
    *_CONVOLUTIONS,
    _aten._native_batch_norm_legit_no_training.default,
    _aten.adaptive_avg_pool2d.default,
    _aten.avg_pool2d.default,
    _aten.max_pool2d.default,
    operator.getitem,
)


def prepare(graph: Graph) -> dict[str, WeightSpec]:
    """Rewrites the graph in place, and returns channels_last specs for convolution weights."""
    weights = {
        name: [user for _, user in uses]
        for name, uses in graph.uses_of_constants().items()
        if all(user.target in _CONVOLUTIONS and user.args[1] is each for each, user in uses)
        # With channels_last bfloat16 weights, oneDNN crashes on some narrow images.
        and graph.weights[name].dtype != "bfloat16"
    }
    convolutions = {user for users in weights.values() for user in users}
    boundaries = [
        boundary
        for method in graph.methods.values()
        for boundary in _boundaries(method.program.graph, convolutions)
    ]
    # If the model chose a layout itself, it could not be restored.
    if not all(is_row_major(image.meta["val"]) for image, _ in boundaries):
        return {}
    for image, users in boundaries:
        restore_format(image, torch.contiguous_format, users)
    return {name: graph.weights[name].channels_last() for name in weights}


def _boundaries(graph: torch.fx.Graph, convolutions: set[Node]) -> list[tuple[Node, list[Node]]]:
    """Returns each tensor whose layout changes, with the users that may depend on its layout."""
    changed: dict[Node, None] = {}
    for node in graph.nodes:
        follows = _is_layout_agnostic(node) and any(
            each in changed for each in node.all_input_nodes
        )
        if node in convolutions or follows:
            changed[node] = None
    # The method copies its results into their layouts.
    users = {
        x: [u for u in x.users if not _is_layout_agnostic(u) and u.op != "output"] for x in changed
    }
    return [(image, each) for image, each in users.items() if each]


def _is_layout_agnostic(node: Node) -> bool:
    return node.target in _LAYOUT_AGNOSTIC or torch.Tag.pointwise in getattr(
        node.target, "tags", ()
    )
