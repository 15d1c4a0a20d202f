"""Packs a model with one weight in memory at a time.

This overrides PackageExporter._persistent_id, which is private: it writes each storage as the
pickler reaches it. Should that move, `exporter` fails.
"""

import contextlib
from collections.abc import Iterator
from typing import IO, Any

import torch
import torch.package

from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import WeightSpec


class WeightStreamer:
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._unwritten: dict[int, tuple[str, torch.Tensor]] = {}

    def placeholder(self, name: str, spec: WeightSpec) -> torch.Tensor:
        """Returns an uninitialized tensor, which `exporter` fills just before it writes it."""
        tensor = spec.empty()
        if tensor.numel():
            self._unwritten[tensor.data_ptr()] = name, tensor
        return tensor

    @contextlib.contextmanager
    def exporter(self, stream: IO[bytes]) -> Iterator[torch.package.PackageExporter]:
        weights, unwritten = self._weights, self._unwritten

        class Exporter(torch.package.PackageExporter):
            def _persistent_id(self, value: Any) -> Any:
                write: Any = super()._persistent_id
                if not torch.is_storage(value) or value.data_ptr() not in unwritten:
                    return write(value)
                name, tensor = unwritten.pop(value.data_ptr())
                tensor.copy_(weights[name])
                identity = write(value)
                tensor.untyped_storage().resize_(0)
                return identity

        with Exporter(stream) as exporter:
            yield exporter
        assert not unwritten, "the archive would hold weights that were never filled in"
