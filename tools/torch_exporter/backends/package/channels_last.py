"""Keeps images channels_last from one convolution to the next, which spares each two copies."""

import operator

import torch
from torch.fx import Node

from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.lowering.strides import is_row_major

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding)
# These, and pointwise operators, give the same values whatever the layout. Others may not.
_INDIFFERENT = (
    *_CONVOLUTIONS,
    _aten._native_batch_norm_legit_no_training.default,
    _aten.adaptive_avg_pool2d.default,
    _aten.avg_pool2d.default,
    _aten.max_pool2d.default,
    operator.getitem,
)


def prepare(graph: Graph) -> dict[str, WeightSpec]:
    """Rewrites the graph in place, and returns new specs for the filters."""
    filters = {
        name: [user for _, user in uses]
        for name, uses in graph.uses_of_constants().items()
        if all(user.target in _CONVOLUTIONS and user.args[1] is each for each, user in uses)
        # With those channels_last, oneDNN crashes on some narrow images.
        and graph.weights[name].dtype != "bfloat16"
    }
    convolutions = {user for users in filters.values() for user in users}
    borders = [
        border
        for method in graph.methods.values()
        for border in _borders(method.program.graph, convolutions)
    ]
    # Where the model chose a layout itself, that could not be restored.
    if not all(is_row_major(image.meta["val"]) for image, _ in borders):
        return {}
    for image, users in borders:
        with image.graph.inserting_after(image):
            # contiguous() would leave one pixel or one channel as it is.
            restored = image.graph.call_function(
                _aten.clone.default, (image,), {"memory_format": torch.contiguous_format}
            )
        for user in users:
            user.replace_input_with(image, restored)
    return {name: graph.weights[name].channels_last() for name in filters}


def _borders(graph: torch.fx.Graph, convolutions: set[Node]) -> list[tuple[Node, list[Node]]]:
    """Each tensor whose layout changes, with the users that may depend on it."""
    changed: dict[Node, None] = {}
    for node in graph.nodes:
        follows = _is_indifferent(node) and any(each in changed for each in node.all_input_nodes)
        if node in convolutions or follows:
            changed[node] = None
    # The method copies its results into their layouts.
    users = {
        x: [u for u in x.users if not _is_indifferent(u) and u.op != "output"] for x in changed
    }
    return [(image, each) for image, each in users.items() if each]


def _is_indifferent(node: Node) -> bool:
    return node.target in _INDIFFERENT or torch.Tag.pointwise in getattr(node.target, "tags", ())
