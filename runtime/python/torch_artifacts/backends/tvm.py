"""Runs TVM libraries. A function takes state, inputs and weights, and returns the state last.

State that it updates in place comes back as the same tensor. tvm_cuda.py extends this to GPUs.
"""

from collections.abc import Callable
from typing import Any

import numpy

from torch_artifacts import arrays, cpus, preflight
from torch_artifacts.backends import BaseProgram, LoadRequest, tvm_process
from torch_artifacts.backends.tvm_process import tvm_ffi
from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature, TensorSpec
from torch_artifacts.tensor_file import TensorFile

Instrument = Callable[..., None]  # The virtual machine calls it before and after each step.
POOLED_ALLOCATOR = 2
_CPU = 1


class Program(BaseProgram):
    def __init__(self, request: LoadRequest, instrument: Instrument | None = None) -> None:
        manifest = request.manifest
        self._instrument, self._threads = instrument, request.threads
        self.needs_recovery = request.details["needs_recovery"]
        preflight.check_version(manifest, "tvm", tvm_process.load_runtime())
        self._library = tvm_process.load_library(request.path("code").read_bytes())
        self._view = tvm_ffi.get_global_func("runtime.TVMTensorCreateView")
        stored = TensorFile.read(request.path("weights"), mapped=request.mmap).arrays
        state = {
            spec.name: numpy.zeros(spec.shape_at({}), arrays.DTYPES[spec.dtype])
            if spec.name in request.details.get("zero_state", ())
            else arrays.in_logical_order(spec, stored[f"state.{spec.name}"])
            for spec in manifest.signature.state
        }
        super().__init__(manifest.signature, state)
        methods = request.details["methods"]
        self._functions = {name: each["function"] for name, each in methods.items()}
        used = {name for each in methods.values() for name in each["weights"]}
        weights = {name: self.on_device(arrays.writable(stored[name])) for name in used}
        self._weights = {name: [weights[x] for x in methods[name]["weights"]] for name in methods}
        self._idle_vms = [self._new_vm()]

    def on_device(self, weight: arrays.Array) -> Any:
        return tvm_ffi.from_dlpack(weight)

    def devices(self) -> list[int]:
        """Returns the type, index and allocator of each device of a virtual machine."""
        return [_CPU, 0, POOLED_ALLOCATOR]

    def _new_vm(self) -> dict[str, Any]:
        """Returns the methods of a new virtual machine, which can run one call at a time."""
        vm = self._library.module["vm_load_executable"]()
        vm["vm_initialization"](*self.devices())
        if self._instrument:
            vm["set_instrument"](self._instrument)
        return {name: vm[function] for name, function in self._functions.items()}

    def run(self, method: MethodSignature, state: list[Any], inputs: list[Any]) -> list[Any]:
        self._library.use_threads(self._threads or cpus.default_threads())
        arguments = [*state, *map(self.to_tvm, method.inputs, inputs), *self._weights[method.name]]
        try:
            vm = self._idle_vms.pop()
        except IndexError:
            vm = self._new_vm()
        try:
            results = list(vm[method.name](*arguments))
        except ValueError as error:  # The checks in the compiled code raise this type.
            raise InputError(f"{method.name}: {error}") from None
        self._idle_vms.append(vm)
        return [*map(self.from_tvm, method.outputs, results), *results[len(method.outputs) :]]

    def to_tvm(self, spec: TensorSpec, value: Any) -> Any:
        """Returns a view of a tensor or an array, whose axes are in their order in memory."""
        if not isinstance(value, numpy.ndarray):
            is_channels_last = spec.layout == "channels_last"
            return tvm_ffi.from_dlpack(value.movedim(1, -1) if is_channels_last else value)
        tensor = tvm_ffi.from_dlpack(arrays.in_memory_order(spec, value))
        return self._as_dtype(tensor, "bfloat16") if spec.dtype == "bfloat16" else tensor

    def from_tvm(self, spec: TensorSpec, tensor: Any) -> Any:
        bits = self._as_dtype(tensor, "uint16") if spec.dtype == "bfloat16" else tensor
        return arrays.in_logical_order(spec, arrays.writable(numpy.from_dlpack(bits)))

    def _as_dtype(self, tensor: Any, dtype: str) -> Any:
        return self._view(tensor, tvm_ffi.Shape(tensor.shape), tvm_ffi.dtype(dtype), 0)

    def copy_in(self, spec: TensorSpec, array: arrays.Array) -> Any:
        return self.to_tvm(spec, arrays.copy(spec, array))

    def copy_out(self, spec: TensorSpec, value: Any) -> arrays.Array:
        return arrays.copy(spec, self.from_tvm(spec, value))


def load(request: LoadRequest) -> Program:
    if request.manifest.target.device == "cpu":
        return Program(request)
    from torch_artifacts.backends.tvm_cuda import CudaProgram  # It imports torch.

    return CudaProgram(request)
