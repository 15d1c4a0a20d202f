"""The program of the GPU back ends that run on libtorch: AOTInductor and TensorRT."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext

import torch

from torch_artifacts.backends import LoadRequest, tf32
from torch_artifacts.backends.libtorch import input_error
from torch_artifacts.backends.torch_state import TorchProgram
from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature
from torch_artifacts.tensor_file import TensorFile
from torch_artifacts.tensors import in_layout

# A compiled method. It takes state and then inputs, and returns what BaseProgram.run does. If the
# manifest lists it in `flags_bad_index`, a last result says whether an index was out of range.
Function = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class Program(TorchProgram):
    def __init__(self, request: LoadRequest, functions: Mapping[str, Function]) -> None:
        self._functions, details = functions, request.manifest.details
        self._flags_bad_index = details.get("flags_bad_index", ())
        self._uses_tf32 = details.get("tf32", False)
        # An engine without TorchScript runs none of torch's kernels, so it skips the TF32 switches.
        self._is_plain_engine = details.get("format") == "engine"
        self.device = request.manifest.target.device
        super().__init__(request.manifest.signature, TensorFile.read(request.path("state")).arrays)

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
