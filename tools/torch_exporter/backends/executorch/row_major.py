"""Keeps every tensor between a method's inputs and outputs in row-major order.

Most portable kernels refuse channels_last, or a mix of layouts. XNNPACK picks its own in any case.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import traceback

from torch_artifacts.signature import Signature
from torch_exporter.backends import programs
from torch_exporter.backends.executorch import attention
from torch_exporter.backends.strides import reads_hidden_strides
from torch_exporter.capture.graph import Graph, submodule_of
from torch_exporter.errors import ExportError

SUBMODULE = "submodule"  # In a node's "custom" metadata: where in the model it comes from.
_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)


class _RowMajor(torch.fx.Interpreter):
    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().placeholder(target, args, kwargs)
        return value.contiguous() if isinstance(value, torch.Tensor) else value

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        # Tracing takes a permuted tensor to be channels_last, but here it is a row-major copy.
        return [each.contiguous() for each in super().output(target, args, kwargs)]

    def run_node(self, node: torch.fx.Node) -> Any:
        if reads_hidden_strides(node):
            raise ExportError("ExecuTorch runs as_strided only on a whole, contiguous tensor.")
        self._submodule = submodule_of(node)
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _aten.clone.default:
            # Nothing is changed in place here, and XNNPACK fails to return a value beside its copy.
            target = _aten.contiguous.default
        # A view that was traced for other strides may no longer be one.
        target = _aten.reshape.default if target in _VIEWS else target
        if "memory_format" in kwargs:
            kwargs = {**kwargs, "memory_format": torch.contiguous_format}
        with traceback.preserve_node_meta(), traceback.annotate({SUBMODULE: self._submodule}):
            return super().call_function(target, args, kwargs)


class _WithOurAttention(_RowMajor):
    def run(self, *args: Any, **kwargs: Any) -> Any:
        self._attend = attention.sharing_masks()
        return super().run(*args, **kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        target = self._attend if target is attention.OPERATOR else target
        return super().call_function(target, args, kwargs)


def module_for(
    graph: Graph,
    signature: Signature,
    name: str,
    weights: Mapping[str, torch.Tensor],
    *,
    keep_attention: bool = False,
) -> torch.nn.Module:
    interpreter = _RowMajor if keep_attention else _WithOurAttention
    return programs.module_for(graph, signature, name, weights, interpreter=interpreter)
