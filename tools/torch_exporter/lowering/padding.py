"""Pads an image before a half-precision convolution, where oneDNN would crash on doing so itself.

It does if the convolution has a stride and a dilation, and some window holds nothing but padding.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.operator_schemas import normalize_function

from torch_exporter.capture.graph import Graph

aten = torch.ops.aten
_CONVOLUTIONS = (
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv3d.default,
    aten.convolution.default,
)


def pad_before_convolutions(graph: Graph, precision: str | None = None) -> None:
    """Rewrites the graph in place. `precision` is the half type that float32 will be cast to."""
    for method in graph.methods.values():
        for module in method.program.graph_module.modules():
            assert isinstance(module, GraphModule)
            for node in [each for each in module.graph.nodes if each.target in _CONVOLUTIONS]:
                if precision or node.meta["val"].dtype in (torch.bfloat16, torch.float16):
                    _pad_before(node)
            module.recompile()


def _pad_before(convolution: Any) -> None:
    bound = normalize_function(
        convolution.target, convolution.args, convolution.kwargs, None, None, True
    )
    assert bound
    given = bound.kwargs
    if given.get("transposed") or not any(given["padding"]):
        return
    if max(given["stride"]) == 1 or max(given["dilation"]) == 1:
        return
    image: Node = given["input"]
    sides = given["weight"].meta["val"].dim() - 2
    margins = [n for n in reversed((list(given["padding"]) * sides)[:sides]) for _ in range(2)]
    with convolution.graph.inserting_before(convolution):
        padded = convolution.graph.call_function(aten.constant_pad_nd.default, (image, margins))
    padded.meta["val"] = aten.constant_pad_nd.default(image.meta["val"], margins)
    convolution.args = tuple((given | {"input": padded, "padding": [0] * sides}).values())
    convolution.kwargs = {}
