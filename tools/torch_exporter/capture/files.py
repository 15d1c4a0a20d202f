"""The three outputs of a capture. They are separate so that each action sees only what it needs."""

import collections
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from torch_artifacts.signature import Signature
from torch_exporter.capture import graph_json
from torch_exporter.capture.graph import Graph

_SOURCE_KEY = "source"


@dataclasses.dataclass(frozen=True)
class Capture:
    graph: Graph
    signature: Signature
    tensors: Mapping[str, torch.Tensor]
    weights_source: Mapping[str, Any]

    def write(self, graph: Path, weights: Path, signature: Path) -> None:
        graph.write_text(graph_json.dumps(self.graph))
        signature.write_text(json.dumps(self.signature.to_json(), indent=2) + "\n")
        safetensors.torch.save_file(
            _unshared(self.tensors),
            weights,
            {_SOURCE_KEY: json.dumps(self.weights_source)},
        )


class Weights:
    """Reads one tensor at a time."""

    def __init__(self, path: Path) -> None:
        self._file = safetensors.safe_open(path, "pt")
        self.source: dict[str, Any] = json.loads(self._file.metadata()[_SOURCE_KEY])

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self._file.get_tensor(name)
        return tensor


def read_graph(path: Path) -> Graph:
    return graph_json.loads(path.read_text())


def read_signature(path: Path) -> Signature:
    return Signature.from_json(json.loads(path.read_bytes()))


def _unshared(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """safetensors refuses tensors that share memory. The others are not copied."""
    users = collections.Counter(each.untyped_storage().data_ptr() for each in tensors.values())
    return {
        name: each.contiguous()
        if users[each.untyped_storage().data_ptr()] == 1
        else each.clone(memory_format=torch.contiguous_format)
        for name, each in tensors.items()
    }
