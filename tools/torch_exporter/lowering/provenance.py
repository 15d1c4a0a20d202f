"""Tracks which operator and submodule of the model a lowered node came from, for messages."""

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
        return f" (in submodule '{self.submodule}')" if self.submodule else ""

    def __str__(self) -> str:
        return self.operator + self.place


class OriginTracker(torch.fx.Interpreter):
    def run_node(self, node: torch.fx.Node) -> Any:
        # Tracing copies this entry to the nodes that it derives from this one.
        node.meta["custom"] = {_KEY: (str(node.target), submodule_of(node))}
        with traceback.preserve_node_meta():
            return super().run_node(node)


def origin_of(node: torch.fx.Node) -> Origin:
    return Origin(*node.meta.get("custom", {}).get(_KEY, (str(node.target), "")))
