"""Moves a half-precision convolution's padding into a separate operator.

oneDNN crashes if the convolution has a stride and a dilation, and a window holds only padding.
"""

from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_exporter.capture.graph import Graph, named_arguments

aten = torch.ops.aten
_CONVOLUTIONS = (
    aten.conv1d.default,
    aten.conv2d.default,
    aten.conv3d.default,
    aten.convolution.default,
)


def pad_before_convolutions(graph: Graph, half: str | None = None) -> None:
    """Rewrites the graph in place. `half` is the dtype that float32 will be cast to, if any."""
    for method in graph.methods.values():
        for module in method.program.graph_module.modules():
            assert isinstance(module, GraphModule)
            for node in [each for each in module.graph.nodes if each.target in _CONVOLUTIONS]:
                if half or node.meta["val"].dtype in (torch.bfloat16, torch.float16):
                    _pad_before(node)
            module.recompile()


def _pad_before(convolution: Any) -> None:
    args = named_arguments(convolution)
    if args.get("transposed") or not any(args["padding"]):
        return
    if max(args["stride"]) == 1 or max(args["dilation"]) == 1:
        return
    image: Node = args["input"]
    rank = args["weight"].meta["val"].dim() - 2
    padding = [n for n in reversed((list(args["padding"]) * rank)[:rank]) for _ in range(2)]
    with convolution.graph.inserting_before(convolution):
        padded = convolution.graph.call_function(aten.constant_pad_nd.default, (image, padding))
    padded.meta["val"] = aten.constant_pad_nd.default(image.meta["val"], padding)
    convolution.args = tuple((args | {"input": padded, "padding": [0] * rank}).values())
    convolution.kwargs = {}
