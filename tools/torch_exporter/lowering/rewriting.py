"""The interpreter that replaces operators as a back end traces the captured graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.capture.graph import Interpreter
from torch_exporter.lowering import edge_cases, grid_sampling, resizing
from torch_exporter.lowering.origins import NotingOrigins
from torch_exporter.lowering.strides import layout_of

# Takes the captured node and then the operator's arguments. NotImplemented keeps the operator.
Rewrite = Callable[..., Any]


class Rewriting(NotingOrigins, Interpreter):
    rewrites: Mapping[Any, Rewrite] = (
        grid_sampling.REWRITES | edge_cases.REWRITES | resizing.REWRITES
    )

    def run_node(self, node: Node) -> Any:
        self._node = node
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        rewrite = self.rewrites.get(target)
        result = rewrite(self._node, *args, **kwargs) if rewrite else NotImplemented
        if result is NotImplemented:
            return super().call_function(target, args, kwargs)
        return self.laid_out(result)

    def laid_out(self, result: torch.Tensor) -> torch.Tensor:
        """Returns it with the layout that later views were traced for."""
        traced = self._node.meta["val"]
        if layout_of(result) == layout_of(traced):
            return result
        return result.contiguous(memory_format=layout_of(traced))
