"""The loader. `torch_artifacts.load` imports it for a manifest whose back end is "exported"."""

import zipfile
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_artifacts.backends import BaseProgram
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature


class ExportedProgram(BaseProgram):
    def __init__(self, manifest: Manifest, folder: Path, threads: int | None) -> None:
        with zipfile.ZipFile(folder / manifest.files[0].name) as archive:
            state = safetensors.torch.load(archive.read("state.safetensors"))
            self.modules = {
                name: torch.export.load(archive.open(name)).module()
                for name in manifest.signature.methods
            }
        self.threads = threads
        super().__init__(manifest.signature, state)

    def run(
        self, method: MethodSignature, state: list[Any], inputs: list[torch.Tensor]
    ) -> list[Any]:
        try:
            with torch.no_grad(), thread_count(self.threads):
                # A result may be a view of an input or of the state, so each is copied.
                return [each.clone() for each in self.modules[method.name](*state, *inputs)]
        except (IndexError, RuntimeError) as error:
            raise input_error(method.name, error) or error from None


load = ExportedProgram
