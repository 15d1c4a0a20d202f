"""The program of the GPU back ends that run on libtorch: AOTInductor and TensorRT."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path

import safetensors.torch
import torch

from torch_artifacts.arguments import in_layout
from torch_artifacts.backends import BaseProgram, tf32
from torch_artifacts.backends.libtorch import input_error
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature

# A compiled method. It takes state and then inputs, and returns what BaseProgram.run does. If the
# manifest lists it in `flags_bad_index`, a last result says whether an index was out of range.
Function = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class Program(BaseProgram):
    def __init__(self, manifest: Manifest, folder: Path, functions: Mapping[str, Function]) -> None:
        self._functions, details = functions, manifest.details
        self._flags_bad_index = details.get("flags_bad_index", ())
        self._uses_tf32 = details.get("tf32", False)
        # An engine without TorchScript runs none of torch's kernels, so it skips the TF32 switches.
        self._is_plain_engine = details.get("format") == "engine"
        stored = safetensors.torch.load_file(folder / manifest.files[1].name)
        initial_state = {
            spec.name: in_layout(spec, stored[spec.name].to(manifest.target.device, copy=True))
            for spec in manifest.signature.state
        }
        super().__init__(manifest.signature, initial_state)

    def run(
        self, method: MethodSignature, state: list[torch.Tensor], inputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        try:
            with nullcontext() if self._is_plain_engine else tf32.allowed(self._uses_tf32):
                results = self._functions[method.name](state + inputs)
        except (RuntimeError, torch.jit.Error) as error:
            raise input_error(method.name, error) or error from None
        if method.name in self._flags_bad_index and results.pop():
            raise InputError(f"{method.name}: an index is out of range")
        specs = [*method.outputs, *(self.state_specs[name] for name in method.state)]
        return list(map(in_layout, specs, results))
