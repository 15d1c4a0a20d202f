"""Makes operators overwrite an operand that nothing else reads, which saves an allocation."""

import operator

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_exporter.capture.graph import Graph
from torch_exporter.lowering.strides import is_row_major

_aten = torch.ops.aten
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


def prepare(graph: Graph) -> None:
    """Rewrites the graph in place."""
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
