"""Prepares convolutions for oneDNN, which would otherwise reorder their weights on every call."""

import math
from collections.abc import Mapping

import torch

from torch_exporter.capture.graph import Graph, WeightSpec, named_arguments
from torch_exporter.lowering.strides import memory_format_of, restore_format

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding, _aten.convolution.default)
_MIN_ELEMENTS_TO_PACK = 2**15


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
                if spec.dtype == "float32" and math.prod(spec.shape) >= _MIN_ELEMENTS_TO_PACK:
                    _call_onednn(convolution)
    for method in graph.methods.values():
        method.program.graph_module.recompile()
    return new_specs


def has_unambiguous_layout(shape: list[object]) -> bool:
    """Whether strides tell channels_last from contiguous. oneDNN's result follows its input."""
    is_one = [isinstance(length, int) and length == 1 for length in shape]
    return len(shape) == 4 and not is_one[1] and not all(is_one[2:])


def _keep_result_layout(convolution: torch.fx.Node) -> None:
    """Restores the layout that later views were traced for. Inductor optimizes the copy away."""
    strides = convolution.meta["val"].stride()
    if isinstance(strides[-1], int) and strides[-1] == 1:
        traced = memory_format_of(convolution.meta["val"])
        restore_format(convolution, traced, list(convolution.users))


def _call_onednn(convolution: torch.fx.Node) -> None:
    """Switches to oneDNN's operator, which unlike ATen's also takes a prepacked weight."""
    if convolution.target is not _aten.conv2d.default:
        return
    args = named_arguments(convolution)
    if has_unambiguous_layout(list(args["input"].meta["val"].shape)):
        pairs = [(list(args[key]) * 2)[:2] for key in ("padding", "stride", "dilation")]
        tensors = args["input"], args["weight"], args["bias"]
        convolution.target = torch.ops.mkldnn._convolution_pointwise.default
        convolution.args = (*tensors, *pairs, args["groups"], "none", [], "")
        convolution.kwargs = {}
