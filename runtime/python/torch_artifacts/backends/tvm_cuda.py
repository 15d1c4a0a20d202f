"""Runs TVM libraries on the current GPU, whose memory torch allocates."""

from typing import Any

import torch

from torch_artifacts import arrays
from torch_artifacts.backends import LoadRequest, tvm
from torch_artifacts.backends.torch_state import copy_to_array, copy_to_tensor
from torch_artifacts.backends.tvm_process import load_runtime, tvm_ffi
from torch_artifacts.signature import TensorSpec

_CUDA = 2


class CudaProgram(tvm.Program):
    uses_torch = True

    def __init__(self, request: LoadRequest) -> None:
        load_runtime()
        tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime_cuda", "RTLD_GLOBAL")
        super().__init__(request)
        # Views would keep the whole file of weights in the host's memory.
        self.initial_state = {name: each.copy() for name, each in self.initial_state.items()}

    def on_device(self, weight: arrays.Array) -> Any:
        return tvm_ffi.from_dlpack(torch.from_numpy(weight).cuda())

    def devices(self) -> list[int]:
        return [_CUDA, torch.cuda.current_device(), tvm.POOLED_ALLOCATOR, *super().devices()]

    def from_tvm(self, spec: TensorSpec, tensor: Any) -> torch.Tensor:
        # It is copied, or TVM's pool would reuse the memory while the caller's streams read it.
        result = torch.from_dlpack(tensor).clone()
        return result.movedim(-1, 1) if spec.layout == "channels_last" else result

    def copy_in(self, spec: TensorSpec, array: arrays.Array) -> Any:
        return self.to_tvm(spec, copy_to_tensor(spec, array, "cuda"))

    def copy_out(self, spec: TensorSpec, value: Any) -> arrays.Array:
        return copy_to_array(self.from_tvm(spec, value))
