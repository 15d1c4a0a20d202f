"""Reads and writes a capture's weights and signature, without the slow import of `graph_json`."""

import collections
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from torch_artifacts.signature import Signature

_SOURCE_KEY = "source"
_MAX_BYTES_PER_MAPPING = 32 * 2**20


def write_weights(
    path: Path, tensors: Mapping[str, torch.Tensor], source: Mapping[str, Any]
) -> None:
    # safetensors rejects tensors that share memory, so those are cloned.
    users = collections.Counter(each.untyped_storage().data_ptr() for each in tensors.values())
    unshared = {
        name: each.contiguous()
        if users[each.untyped_storage().data_ptr()] == 1
        else each.clone(memory_format=torch.contiguous_format)
        for name, each in tensors.items()
    }
    safetensors.torch.save_file(unshared, path, {_SOURCE_KEY: json.dumps(source)})


class Weights:
    """Reads tensors on demand from an mmap, so that only those in use stay in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._remap()
        self.source: dict[str, Any] = json.loads(self._file.metadata()[_SOURCE_KEY])

    def __getitem__(self, name: str) -> torch.Tensor:
        # The pages of a mapping stay resident until all of its tensors are freed.
        if self._bytes_read > _MAX_BYTES_PER_MAPPING:
            self._remap()
        tensor: torch.Tensor = self._file.get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor

    def _remap(self) -> None:
        self._file = safetensors.safe_open(self.path, "pt")
        self._bytes_read = 0


def read_signature(path: Path) -> Signature:
    return Signature.from_json(json.loads(path.read_bytes()))
