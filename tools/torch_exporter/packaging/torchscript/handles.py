"""Embeds an artifact in a TorchScript module. During the build, its eager model runs instead."""

import types
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch

from torch_artifacts import torchscript
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import Signature
from torch_artifacts.tensors import check_tensors
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel


class Handle(torch.nn.Module):
    """Pickles the artifact's files as tensors, and loads the artifact when it is unpickled."""

    names: list[str]
    files: list[torch.Tensor]

    def __init__(self, path: Path, manifest: Manifest, model: UserModel) -> None:
        super().__init__()
        self.names = [path.name, *(file.name for file in manifest.files)]
        contents = (numpy.fromfile(path.parent / name, numpy.uint8) for name in self.names)
        self.files = list(map(torch.from_numpy, contents))
        self.handle = torchscript.handle_for(_EagerArtifact(model, manifest.signature))

    @torch.jit.export
    def __getstate__(self) -> tuple[list[str], list[torch.Tensor]]:
        return self.names, self.files

    @torch.jit.export
    def __setstate__(self, state: tuple[list[str], list[torch.Tensor]]) -> None:
        self.training = False
        self.names, self.files = state
        self.handle = torch.ops.torch_artifacts.open(self.names, self.files)

    def forward(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        outputs: list[torch.Tensor] = torch.ops.torch_artifacts.call(self.handle, method, inputs)
        return outputs

    @torch.jit.export
    def reset(self) -> None:
        torch.ops.torch_artifacts.reset(self.handle)


class _EagerArtifact:
    """Stands in for an Artifact in our operators. It rejects the same inputs, and needs no GPU."""

    device = "cpu"

    def __init__(self, model: UserModel, signature: Signature) -> None:
        self._eager, self._signature = Eager(model, signature), signature
        self.reset = self._eager.reset

    def method(self, name: str) -> types.SimpleNamespace:
        method = self._signature.methods[name]

        def call_flat(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            check_tensors(method, self._signature.dims, inputs)
            return self._eager(method, inputs)

        return types.SimpleNamespace(signature=method, call_flat=call_flat)
