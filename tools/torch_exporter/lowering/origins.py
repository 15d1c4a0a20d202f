"""Remembers, through torch's rewriting, which of the model's operators a node comes from."""

from typing import Any, NamedTuple

import torch
from torch.fx import traceback

from torch_exporter.capture.graph import submodule_of

_KEY = "origin"


class Origin(NamedTuple):
    operator: str
    submodule: str

    @property
    def place(self) -> str:
        """For a message."""
        return f" (in submodule '{self.submodule}')" if self.submodule else ""


class NotingOrigins(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        # Tracing copies this entry to the nodes that it makes of this one.
        node.meta["custom"] = {_KEY: (str(node.target), submodule_of(node))}
        with traceback.preserve_node_meta():
            return super().run_node(node)


def origin_of(node: torch.fx.Node) -> Origin:
    return Origin(*node.meta.get("custom", {}).get(_KEY, (str(node.target), "")))
