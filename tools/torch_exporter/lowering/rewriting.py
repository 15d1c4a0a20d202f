"""The interpreter that replaces operators as a back end traces the captured graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node, traceback

from torch_exporter.capture.graph import Interpreter
from torch_exporter.lowering import data_dependent, edge_cases, loops, pooling, resizing
from torch_exporter.lowering.provenance import mark_origin
from torch_exporter.lowering.strides import memory_format_of

# Takes the captured node and the operator's arguments. Returning NotImplemented keeps the operator.
Rewrite = Callable[..., Any]
# A compiler's decompositions may give other strides, which no longer allow a view.
VIEWS_AS_RESHAPES: dict[Any, Any] = {
    torch.ops.aten.view.default: lambda _, x, shape: x.reshape(shape)
}
# What a back end needs if it cannot fall back on PyTorch's own kernels.
WITHOUT_ATEN: Mapping[Any, Rewrite] = {
    **VIEWS_AS_RESHAPES,
    **edge_cases.REWRITES,
    **resizing.REWRITES,
    **pooling.ANTIALIASED,
    **data_dependent.REWRITES,
    **loops.AS_WHILE_LOOPS,
}


class RewritingInterpreter(Interpreter):
    rewrites: Mapping[Any, Rewrite] = (
        edge_cases.REWRITES
        | resizing.REWRITES
        | pooling.ADAPTIVE
        | loops.AS_SCANS
        | VIEWS_AS_RESHAPES
    )

    def run_node(self, node: Node) -> Any:
        self._node = node
        mark_origin(node)
        with traceback.preserve_node_meta():
            return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        rewrite = self.rewrites.get(target)
        result = rewrite(self._node, *args, **kwargs) if rewrite else NotImplemented
        if result is NotImplemented:
            return super().call_function(target, args, kwargs)
        return self.with_traced_layout(result) if isinstance(result, torch.Tensor) else result

    def with_traced_layout(self, result: torch.Tensor) -> torch.Tensor:
        """Returns the result in the memory format that later views were traced for."""
        traced = self._node.meta["val"]
        if result.dim() < 4 or memory_format_of(result) == memory_format_of(traced):
            return result
        return result.contiguous(memory_format=memory_format_of(traced))
