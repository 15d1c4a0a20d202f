"""Prepares convolutions for oneDNN, which would otherwise convert their filters on every call."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_exporter.capture.graph import Graph, WeightSpec
from torch_exporter.lowering.strides import layout_of

_aten = torch.ops.aten
_CONVOLUTIONS = (_aten.conv2d.default, _aten.conv2d.padding, _aten.convolution.default)
_WORTH_PACKING = 2**15  # Elements of a filter.


def prepare(graph: Graph, specs: Mapping[str, WeightSpec]) -> dict[str, WeightSpec]:
    """Rewrites the graph in place, and returns new specs for the filters: channels_last."""
    moved = {}
    for name, uses in graph.uses_of_constants().items():
        spec = specs[name]
        is_filter = [user.target in _CONVOLUTIONS and user.args[1] is each for each, user in uses]
        if len(spec.shape) == 4 and all(is_filter):
            moved[name] = spec.channels_last()
            for _, convolution in uses:
                _keep_result_layout(convolution)
                if spec.dtype == "float32" and math.prod(spec.shape) >= _WORTH_PACKING:
                    _call_onednn(convolution)
    for method in graph.methods.values():
        method.program.graph_module.recompile()
    return moved


def has_definite_layout(shape: list[object]) -> bool:
    """Whether an input can be told to be channels_last. oneDNN lays out its result to match."""
    is_one = [isinstance(length, int) and length == 1 for length in shape]
    return len(shape) == 4 and not is_one[1] and not all(is_one[2:])


def _keep_result_layout(convolution: torch.fx.Node) -> None:
    """Later views were traced for it. Inductor picks layouts by itself, and makes no such copy."""
    strides = convolution.meta["val"].stride()
    if isinstance(strides[-1], int) and strides[-1] == 1:
        # contiguous() would leave one pixel or one channel as it is.
        layout: dict[str, Any] = {"memory_format": layout_of(convolution.meta["val"])}
        with convolution.graph.inserting_after(convolution):
            restored = convolution.graph.call_function(_aten.clone.default, (convolution,), layout)
        restored.meta["val"] = convolution.meta["val"]
        convolution.replace_all_uses_with(restored, lambda user: user is not restored)


def _call_onednn(convolution: torch.fx.Node) -> None:
    """Unlike ATen's operator, oneDNN's also takes a filter that the runtime has packed."""
    if convolution.target is not _aten.conv2d.default:
        return
    assert convolution.graph.owning_module
    bound = convolution.normalized_arguments(
        convolution.graph.owning_module, normalize_to_only_use_kwargs=True
    )
    assert bound
    given = bound.kwargs
    if has_definite_layout(list(given["input"].meta["val"].shape)):
        pairs = [(list(given[key]) * 2)[:2] for key in ("padding", "stride", "dilation")]
        tensors = given["input"], given["weight"], given["bias"]
        convolution.target = torch.ops.mkldnn._convolution_pointwise.default
        convolution.args = (*tensors, *pairs, given["groups"], "none", [], "")
        convolution.kwargs = {}
