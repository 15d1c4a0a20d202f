"""Traces a method for ExecuTorch, with every intermediate tensor in row-major order.

Most portable kernels reject channels_last, or a mix of layouts. XNNPACK picks its own anyway.
"""

from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts.signature import Signature
from torch_exporter.backends.executorch import attention, upcasting
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import ExportError
from torch_exporter.lowering import method_export
from torch_exporter.lowering.rewriting import Rewrite, RewritingInterpreter
from torch_exporter.lowering.strides import reads_hidden_strides

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten._unsafe_view.default)


class _RowMajor(RewritingInterpreter):
    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().placeholder(target, args, kwargs)
        return value.contiguous() if isinstance(value, torch.Tensor) else value

    def output(self, target: Any, args: Any, kwargs: Any) -> Any:
        results = zip(super().output(target, args, kwargs), self._node.args[0], strict=True)  # type: ignore[arg-type]
        # Tracing takes a permuted tensor to be channels_last, but here it is a row-major copy.
        return [upcasting.to_traced_dtype(*each).contiguous() for each in results]

    def run_node(self, node: torch.fx.Node) -> Any:
        if reads_hidden_strides(node):
            raise ExportError("ExecuTorch runs as_strided only on a whole, contiguous tensor.")
        return super().run_node(node)

    def with_traced_layout(self, result: torch.Tensor) -> torch.Tensor:
        return result.contiguous()

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is _aten._assert_tensor_metadata.default:
            return None
        if target is _aten.clone.default:
            # Nothing is changed in place here, and XNNPACK fails to return a value beside its copy.
            target = _aten.contiguous.default
        # A view that was traced for other strides may no longer be one.
        target = _aten.reshape.default if target in _VIEWS else target
        if "memory_format" in kwargs:
            kwargs = {**kwargs, "memory_format": torch.contiguous_format}
        args, kwargs = upcasting.upcast_arguments(self._node, target, args, kwargs)
        return super().call_function(target, args, kwargs)


def module_for(
    graph: Graph,
    signature: Signature,
    name: str,
    weights: Mapping[str, torch.Tensor],
    table: Mapping[Any, Rewrite],
    *,
    keep_attention: bool = False,
) -> torch.nn.Module:
    """Returns the method as `method_export.module_for` does, with the rewrites in `table`."""

    class Lowering(_RowMajor):
        def run(self, *args: Any, **kwargs: Any) -> Any:
            attend = attention.with_mask_cache()
            for_attention = {attention.OPERATOR: lambda _, *args, **kwargs: attend(*args, **kwargs)}
            self.rewrites = table if keep_attention else {**table, **for_attention}
            return super().run(*args, **kwargs)

    return method_export.module_for(graph, signature, name, weights, interpreter=Lowering)
