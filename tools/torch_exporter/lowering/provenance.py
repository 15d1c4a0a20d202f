"""Tracks which operator and submodule of the model a lowered node came from, for messages."""

from typing import NamedTuple

import torch

from torch_exporter.blockers import Blocker
from torch_exporter.capture.graph import submodule_of

_KEY = "origin"


class Origin(NamedTuple):
    operator: str
    submodule: str

    @property
    def place(self) -> str:
        return f" (in submodule '{self.submodule}')" if self.submodule else ""

    def blocker(self, detail: str = "") -> Blocker:
        return Blocker(self.operator, self.submodule, detail)

    def __str__(self) -> str:
        return self.operator + self.place


def mark_origin(node: torch.fx.Node) -> None:
    """Records the origin. Under `preserve_node_meta`, tracing copies it to each derived node."""
    node.meta["custom"] = {_KEY: (str(node.target), submodule_of(node))}


def origin_of(node: torch.fx.Node) -> Origin:
    return Origin(*node.meta.get("custom", {}).get(_KEY, (str(node.target), "")))
