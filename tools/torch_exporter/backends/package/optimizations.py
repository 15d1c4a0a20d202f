"""Rewrites the graph to run faster in eager PyTorch, with fewer copies and allocations."""

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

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
_IN_PLACE = {
    _aten.add.Tensor: _aten.add_.Tensor,
    _aten.gelu.default: _aten.gelu_.default,
    _aten.relu.default: _aten.relu_.default,
    _aten.silu.default: _aten.silu_.default,
}
# These allocate their results, and their gradients do not read those results.
_ALLOCATING = (
    _aten._native_batch_norm_legit_no_training.default,
    _aten.add.Tensor,
    _aten.add_.Tensor,
    _aten.addmm.default,
    _aten.conv2d.default,
    _aten.linear.default,
)


def use_channels_last(graph: Graph) -> dict[str, WeightSpec]:
    """Keeps images channels_last to save each convolution two copies. Returns new weight specs."""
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
        reads_changed = any(each in changed for each in node.all_input_nodes)
        if node in convolutions or (reads_changed and _is_layout_agnostic(node)):
            changed[node] = None
    # The method copies its results into their layouts.
    users = {
        x: [u for u in x.users if not _is_layout_agnostic(u) and u.op != "output"] for x in changed
    }
    return [(image, each) for image, each in users.items() if each]


def _is_layout_agnostic(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return is_pointwise or node.target in _LAYOUT_AGNOSTIC


def use_in_place_operators(graph: Graph) -> None:
    """Makes operators overwrite an operand that nothing else reads, which saves an allocation."""
    for method in graph.methods.values():
        for node in method.program.graph.nodes:
            if node.target in _IN_PLACE and _may_overwrite(node, node.args[0]):
                node.target = _IN_PLACE[node.target]


def owns_memory(node: object) -> bool:
    """Whether the node's result is known not to alias an input, a weight or state."""
    return isinstance(node, Node) and node.target in (*_ALLOCATING, *_IN_PLACE, *_IN_PLACE.values())


def _may_overwrite(node: Node, operand: object) -> bool:
    if not isinstance(operand, Node) or len(operand.users) > 1:
        return False
    producer = operand
    if operand.target is operator.getitem:
        producer = operand.all_input_nodes[0]
        if sum(each.args == operand.args for each in producer.users) > 1:
            return False
    if producer.target not in _ALLOCATING:
        return False
    old, new = operand.meta["val"], node.meta["val"]
    traits = ((*each.shape, *each.stride()) for each in (old, new))
    return old.dtype is new.dtype and is_row_major(old) and statically_known_true(sym_eq(*traits))
