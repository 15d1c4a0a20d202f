"""The loader. `torch_artifacts.load` imports it for a manifest whose back end is "exported"."""

import zipfile
from typing import Any

import torch

from torch_artifacts.backends import LoadRequest
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.backends.torch_state import TorchProgram
from torch_artifacts.signature import MethodSignature
from torch_artifacts.tensor_file import TensorFile


class ExportedProgram(TorchProgram):
    def __init__(self, request: LoadRequest) -> None:
        signature = request.manifest.signature
        with zipfile.ZipFile(request.path("code")) as archive:
            state = TensorFile.parse(archive.read("state.safetensors")).arrays
            # The runtime checks sizes. torch's own guards would refuse an axis of length 1.
            self.modules = {
                name: torch.export.load(archive.open(name)).module(check_guards=False)
                for name in signature.methods
            }
        self.threads = request.threads
        super().__init__(signature, state)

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
