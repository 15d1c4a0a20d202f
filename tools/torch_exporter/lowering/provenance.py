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
    # Tracing does not tell the operators of a loop or a branch which submodule they lie in.
    for each in node.all_input_nodes if submodule_of(node) else ():
        if each.op == "get_attr":
            for inner in getattr(node.graph.owning_module, str(each.target)).graph.nodes:
                if not submodule_of(inner):
                    inner.meta["nn_module_stack"] = node.meta["nn_module_stack"]


def origin_of(node: torch.fx.Node) -> Origin:
    return Origin(*node.meta.get("custom", {}).get(_KEY, (str(node.target), "")))
