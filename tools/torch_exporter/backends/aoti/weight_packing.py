"""Finds the convolution weights in Inductor's lowered graph that a runtime may prepack.

oneDNN's packed layout depends on the CPU, the thread count and the input's size, and a wrongly
packed weight is far slower than a plain one. So packages hold plain weights, packed on load.
"""

import contextlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir, mkldnn_ir
from torch._inductor.fx_passes.mkldnn_fusion import CpuMkldnnDeviceOp
from torch._inductor.graph import GraphLowering

from torch_exporter.backends.aoti.convolutions import has_unambiguous_layout

_INPUT_AND_WEIGHT: dict[type, tuple[int, int]] = {
    mkldnn_ir.ConvolutionUnary: (0, 1),
    mkldnn_ir.ConvolutionBinary: (0, 2),
    mkldnn_ir.ConvolutionBinaryInplace: (1, 2),
}


def packing_disabled() -> contextlib.AbstractContextManager[Any]:
    """Stops freezing from packing convolution weights for the build machine."""
    pack: Any = CpuMkldnnDeviceOp.pack_conv_weight

    def keep(self: Any, graph: Any, transposed: bool, weight: Any, params: Any, size: Any) -> Any:
        if transposed or not has_unambiguous_layout(list(size)):
            return pack(self, graph, transposed, weight, params, size)
        return weight

    return mock.patch.object(CpuMkldnnDeviceOp, "pack_conv_weight", keep)


def packable_weights(
    root: GraphLowering, branches: Sequence[GraphLowering], shapes: Sequence[Sequence[int]]
) -> dict[str, dict[str, Any]]:
    """Returns the constants that only convolutions read, with how to pack each for `shapes`."""
    sizes = _symbol_values(root, shapes)
    weights: dict[str, dict[str, Any]] = {}
    needed_unpacked = {name for graph in (root, *branches) for name in graph.get_output_names()}
    for graph in (root, *branches):
        for operation in graph.operations:
            found = _packing_of(operation, sizes) if graph is root else {}
            needed_unpacked |= set(operation.get_read_names()) - found.keys()
            # A weight cannot be packed for two different convolutions.
            needed_unpacked |= {name for name, x in found.items() if weights.get(name, x) != x}
            weights |= found
    return {name: params for name, params in weights.items() if name not in needed_unpacked}


def _symbol_values(graph: GraphLowering, shapes: Sequence[Sequence[int]]) -> dict[Any, Any]:
    tensors = [each for each in graph.graph_inputs.values() if isinstance(each, ir.TensorBox)]
    values: dict[Any, Any] = {}
    for tensor, shape in zip(tensors, shapes, strict=True):
        for length, value in zip(tensor.get_size(), shape, strict=True):
            for symbol in length.free_symbols:
                values.update(*sympy.solve(length - value, symbol, dict=True))
    return values


def _packing_of(operation: Any, sizes: dict[Any, Any]) -> dict[str, dict[str, Any]]:
    """Returns {weight's name: convolution's parameters}, or {} if there is nothing to pack."""
    if type(operation) not in _INPUT_AND_WEIGHT:
        return {}
    image, weight = (operation.inputs[index] for index in _INPUT_AND_WEIGHT[type(operation)])
    shape = [length.subs(sizes) for length in image.get_size()]
    if (
        not isinstance(weight, ir.ConstantBuffer)
        or weight.get_dtype() != torch.float32
        or [each.get_name() for each in operation.inputs].count(weight.get_name()) > 1
        or not all(length.is_number for length in shape)
        or not has_unambiguous_layout(list(map(int, shape)))
    ):
        return {}
    # An absent bias comes first.
    padding, stride, dilation, groups, *_ = (a for a in operation.constant_args if a is not None)
    params = {"padding": padding, "stride": stride, "dilation": dilation, "input_size": shape}
    lists = {key: list(map(int, value)) for key, value in params.items()}
    return {weight.get_name(): {**lists, "groups": int(groups)}}
