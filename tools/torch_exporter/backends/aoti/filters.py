"""Finds, in Inductor's lowered graph, the convolution filters that a runtime may pack.

oneDNN's layout for a filter depends on the CPU, the thread count and the input's size, and a filter
in any other of its layouts is far slower than a plain one. So packages hold plain filters.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir, mkldnn_ir
from torch._inductor.fx_passes.mkldnn_fusion import CpuMkldnnDeviceOp
from torch._inductor.graph import GraphLowering

from torch_exporter.backends.aoti.convolutions import has_definite_layout

_IMAGE_AND_FILTER: dict[type, tuple[int, int]] = {
    mkldnn_ir.ConvolutionUnary: (0, 1),
    mkldnn_ir.ConvolutionBinary: (0, 2),
    mkldnn_ir.ConvolutionBinaryInplace: (1, 2),
}


@contextlib.contextmanager
def left_plain() -> Iterator[None]:
    """Stops freezing from packing filters for the build machine."""
    pack: Any = CpuMkldnnDeviceOp.pack_conv_weight

    def keep(self: Any, graph: Any, transposed: bool, weight: Any, how: Any, size: Any) -> Any:
        if transposed or not has_definite_layout(list(size)):
            return pack(self, graph, transposed, weight, how, size)
        return weight

    with mock.patch.object(CpuMkldnnDeviceOp, "pack_conv_weight", keep):
        yield


def packable(
    root: GraphLowering, branches: Sequence[GraphLowering], shapes: Sequence[Sequence[int]]
) -> dict[str, dict[str, Any]]:
    """The constants that only convolutions read, with how to pack each for inputs of `shapes`."""
    sizes = _symbol_values(root, shapes)
    filters: dict[str, dict[str, Any]] = {}
    needed_plain = {name for graph in (root, *branches) for name in graph.get_output_names()}
    for graph in (root, *branches):
        for operation in graph.operations:
            found = _filter_of(operation, sizes) if graph is root else {}
            needed_plain |= set(operation.get_read_names()) - found.keys()
            needed_plain |= {name for name, how in found.items() if filters.get(name, how) != how}
            filters |= found
    return {name: how for name, how in filters.items() if name not in needed_plain}


def _symbol_values(graph: GraphLowering, shapes: Sequence[Sequence[int]]) -> dict[Any, Any]:
    tensors = [each for each in graph.graph_inputs.values() if isinstance(each, ir.TensorBox)]
    values: dict[Any, Any] = {}
    for tensor, shape in zip(tensors, shapes, strict=True):
        for length, value in zip(tensor.get_size(), shape, strict=True):
            for symbol in length.free_symbols:
                values.update(*sympy.solve(length - value, symbol, dict=True))
    return values


def _filter_of(operation: Any, sizes: dict[Any, Any]) -> dict[str, dict[str, Any]]:
    if type(operation) not in _IMAGE_AND_FILTER:
        return {}
    image, weight = (operation.inputs[index] for index in _IMAGE_AND_FILTER[type(operation)])
    shape = [length.subs(sizes) for length in image.get_size()]
    if (
        not isinstance(weight, ir.ConstantBuffer)
        or weight.get_dtype() != torch.float32
        or [each.get_name() for each in operation.inputs].count(weight.get_name()) > 1
        or not all(length.is_number for length in shape)
        or not has_definite_layout(list(map(int, shape)))
    ):
        return {}
    # An absent bias comes first.
    padding, stride, dilation, groups, *_ = (a for a in operation.constant_args if a is not None)
    how = {"padding": padding, "stride": stride, "dilation": dilation, "input_size": shape}
    lists = {key: list(map(int, value)) for key, value in how.items()}
    return {weight.get_name(): {**lists, "groups": int(groups)}}
