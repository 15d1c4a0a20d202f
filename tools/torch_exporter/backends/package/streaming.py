"""Packs a model with one weight in memory at a time.

This overrides PackageExporter._persistent_id, which is private: it writes each storage as the
pickler reaches it. Should that move, `unwritten` stays full and linking fails.
"""

from collections.abc import Mapping
from typing import IO, Any

import torch
import torch.package

from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import WeightSpec


class StreamingExporter(torch.package.PackageExporter):
    def __init__(self, stream: IO[bytes], weights: Weights) -> None:
        super().__init__(stream)
        self._weights = weights
        self.unwritten: dict[int, tuple[str, torch.Tensor]] = {}

    def placeholder(self, name: str, spec: Mapping[str, Any]) -> torch.Tensor:
        """Returns an uninitialized tensor, which is filled just before it is written."""
        tensor = WeightSpec(**spec).empty()
        if tensor.numel():
            self.unwritten[tensor.data_ptr()] = name, tensor
        return tensor

    def _persistent_id(self, value: Any) -> Any:
        write: Any = super()._persistent_id
        if not torch.is_storage(value) or value.data_ptr() not in self.unwritten:
            return write(value)
        name, tensor = self.unwritten.pop(value.data_ptr())
        tensor.copy_(self._weights[name])
        identity = write(value)
        tensor.untyped_storage().resize_(0)
        return identity
