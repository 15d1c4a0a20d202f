"""Replaces convolutions and linear layers by calls of our own kernels, which are in kernels/.

oneDNN and MKL repack a weight on every call, unless it was packed for one CPU and one input size.
Our layout suits all of them, so linking writes it. A batch norm, a residual and an activation after
the layer are fused into it. packed_operator.py tells Inductor how to call the kernels.
"""

import dataclasses
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.backends.aoti.packed_operator import packed_layer
from torch_exporter.backends.aoti.packing import Packing
from torch_exporter.capture.graph import Graph, named_arguments
from torch_exporter.lowering.strides import are_known_equal, memory_format_of, restore_format

aten = torch.ops.aten
_CONVOLUTIONS = (aten.conv1d.default, aten.conv2d.default, aten.conv1d.padding, aten.conv2d.padding)
# For each form of a linear layer: the positions of its input, weight and bias.
_LINEAR = {
    aten.linear.default: (0, 1, 2),
    aten.addmm.default: (1, 2, 0),
    aten.mm.default: (0, 1, 2),
    aten.matmul.default: (0, 1, 2),
}
_FEWEST_WEIGHTS = 256  # A smaller layer is not worth compiling the kernels for.
_FEWEST_DEPTHWISE_CHANNELS = 16  # They must fill a vector.
_FEWEST_COLUMNS = 4  # With fewer outputs for each group, a panel would be mostly padding.
# These follow `Activation` in kernels/layer.h.
_CLAMP = 1
_ACTIVATIONS = {
    aten.silu.default: 2,
    aten.gelu.default: 3,
    aten.hardswish.default: 4,
    aten.sigmoid.default: 5,
}
_CLAMPS = {aten.relu.default: (0, math.inf), aten.relu6.default: (0, 6)}


@dataclasses.dataclass
class _Layer:
    node: Node
    x: Node
    weight: Node
    bias: Node | None
    packing: Packing
    outputs: int
    window: Sequence[int] = (0,) * 8  # The taps, stride, padding and dilation of both axes.


def rewrite(graph: Graph) -> dict[str, Packing]:
    """Rewrites the graph in place, and returns how to pack each weight that the kernels read."""
    packings, layers = {}, list[_Layer]()
    for name, uses in graph.uses_of_constants().items():
        spec = graph.weights[name]
        if spec.dtype != "float32" or math.prod(spec.shape) < _FEWEST_WEIGHTS:
            continue
        found = [_layer_of(*each) for use in uses for each in _through_scans(*use)]
        # A weight that is also read in another way stays as it is, and so is stored only once.
        if len(ways := {each and each.packing for each in found}) == 1 and (packing := ways.pop()):
            packings[name] = packing
            layers += filter(None, found)
    for layer, call in [(each, _fuse(each)) for each in layers]:
        # Later views were traced for another layout. Inductor optimizes this copy away.
        users = [each for each in call.users if each.target is not packed_layer]
        if users and any(layer.window):
            restore_format(call, memory_format_of(call.meta["val"]), users)
    return packings


def _through_scans(weight: Node, user: Any) -> Iterator[tuple[Node, Node]]:
    """Yields the use of a weight, or its uses within the step of a recurrent layer."""
    if user.target is not torch.ops.higher_order.scan:
        yield weight, user
        return
    function, carried, sequences, operands = user.args
    same = user.graph.find_nodes(op="get_attr", target=function.target)
    if weight in (*carried, *sequences) or sum(len(each.users) for each in same) > 1:
        yield weight, user
        return
    step = getattr(user.graph.owning_module, function.target).graph
    inner = step.find_nodes(op="placeholder")[len(carried) + len(sequences) :]
    for operand, own in zip(operands, inner, strict=True):
        for each in own.users if operand is weight else ():
            yield from _through_scans(own, each)


def _layer_of(weight: Node, node: Any) -> _Layer | None:
    """Returns the layer that this node is, if the kernels can compute it with that weight."""
    shape, uses = weight.meta["val"].shape, [*node.args, *node.kwargs.values()].count(weight)
    if node.target in _LINEAR and len(shape) == 2 and not node.kwargs and uses == 1:
        operands: list[Any] = [*node.args, None]
        x, own, bias = (operands[position] for position in _LINEAR[node.target])
        packing = Packing(is_transposed=node.target is not aten.linear.default)
        outputs = shape[packing.is_transposed]
        fits = bias is None or are_known_equal(bias.meta["val"].shape, (outputs,))
        is_eligible = own is weight and fits and outputs >= _FEWEST_COLUMNS
        return _Layer(node, x, weight, bias, packing, outputs) if is_eligible else None
    if node.target not in _CONVOLUTIONS or uses != 1:
        return None
    args, axes = named_arguments(node), len(shape) - 2
    if args["weight"] is not weight or args["input"].meta["val"].dim() != len(shape):
        return None
    stride, dilation = ((list(args[key]) * axes)[:axes] for key in ("stride", "dilation"))
    padding = args["padding"]
    if isinstance(padding, str):
        spans = [(taps - 1) * step for taps, step in zip(shape[2:], dilation, strict=True)]
        # Where "same" pads one side more, this is no int, and the layer is left alone.
        padding = [0 if padding == "valid" else n / 2 if n % 2 else n // 2 for n in spans]
    fields = [shape[2:], stride, (list(padding) * axes)[:axes], dilation]
    # A one-dimensional convolution is of images with one row.
    window = [n for each, one in zip(fields, (1, 1, 0, 1), strict=True) for n in [one, *each][-2:]]
    groups, outputs = args["groups"], shape[0]
    is_depthwise = groups == outputs >= _FEWEST_DEPTHWISE_CHANNELS and shape[1] == 1
    is_static = all(isinstance(each, int) for each in (groups, *window))
    if not is_static or not (is_depthwise or outputs // groups >= _FEWEST_COLUMNS):
        return None
    packing = Packing(groups, is_depthwise)
    return _Layer(node, args["input"], weight, args["bias"], packing, outputs, window)


def _fuse(layer: _Layer) -> Node:
    """Replaces the layer and the operators that fuse into it by one node, and returns that."""
    chain, is_image = [layer.node], layer.node.target in _CONVOLUTIONS
    norm, residual, activation, epsilon = [None] * 4, None, 0, 0.0
    bounds: Sequence[float] = (0, 0)

    def next_user(*targets: Any) -> Any:
        users = list(chain[-1].users)
        return users[0] if len(users) == 1 and users[0].target in targets else None

    has_channels_second = is_image or layer.node.meta["val"].dim() == 2
    if has_channels_second and (
        user := next_user(aten._native_batch_norm_legit_no_training.default)
    ):
        used = [each for each in user.users if each.users]
        is_float32 = all(x.meta["val"].dtype is torch.float32 for x in user.all_input_nodes)
        is_plain = len(used) == 1 and used[0].target is operator.getitem and used[0].args[1] == 0
        if is_plain and is_float32 and user.args[0] is chain[-1] and chain[-1] not in user.args[1:]:
            _, *norm, _, epsilon = user.args
            chain += [user, *(each for each in user.users if not each.users), used[0]]
    if (user := next_user(aten.add.Tensor)) and (residual := _residual(user, chain[-1])):
        chain.append(user)
    if user := next_user(*_CLAMPS, aten.hardtanh.default):
        limits = _CLAMPS.get(user.target) or list(named_arguments(user).values())[1:]
        if all(isinstance(each, int | float) for each in limits):
            activation, bounds = _CLAMP, limits
            chain.append(user)
    elif (user := next_user(*_ACTIVATIONS)) and user.kwargs.get("approximate", "none") == "none":
        activation = _ACTIVATIONS[user.target]
        chain.append(user)

    last, packing = chain.pop(), layer.packing
    last.target = packed_layer
    last.args = (layer.x, layer.weight, [layer.bias, *norm, residual], layer.outputs)
    last.kwargs = {
        "integers": [packing.groups, int(packing.is_depthwise), *layer.window, activation],
        "floats": [float(each) for each in (*bounds, epsilon)],
    }
    for each in reversed(chain):
        each.graph.erase_node(each)
    return last


def _residual(addition: Any, result: Node) -> Node | None:
    """Returns the other operand, if it is a tensor like the result."""
    others = [each for each in addition.args if each is not result]
    if addition.kwargs or len(others) != 1 or not isinstance(others[0], Node):
        return None
    mine, other = result.meta["val"], others[0].meta["val"]
    if not isinstance(other, torch.Tensor) or other.dtype is not mine.dtype:
        return None
    # The sum may follow the other operand's layout, which later operators could rely on.
    keeps_layout = are_known_equal(addition.meta["val"].stride(), mine.stride())
    return others[0] if keeps_layout and are_known_equal(other.shape, mine.shape) else None
