"""Runs TVM libraries. A function takes state, inputs and weights, and returns the state last.

It loads TVM's runtime alone. Importing `tvm` would bring in the compiler.
"""

import functools
import importlib.metadata
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import tvm_ffi

from torch_artifacts import preflight
from torch_artifacts.backends.memory_file import memory_file
from torch_artifacts.backends.state import BaseProgram, State
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature, TensorSpec

Instrument = Callable[..., None]  # The virtual machine calls it before and after each step.
_CPU, _CUDA, _POOLED_ALLOCATOR, _THREADS_SHARE_CPUS = 1, 2, 2, -3
_this_thread = threading.local()


class _Program(BaseProgram):
    def __init__(
        self, manifest: Manifest, folder: Path, threads: int | None, instrument: Instrument | None
    ) -> None:
        self._instrument, self._threads = instrument, threads
        library, weights = (folder / file.name for file in manifest.files)
        self._device = manifest.target.device
        self._library = _load_library(library.read_bytes())
        # Copies are aligned for SIMD loads, and do not change when the file does.
        tensors = {
            name: tvm_ffi.from_dlpack(tensor.to(self._device, copy=True))
            for name, tensor in safetensors.torch.load_file(weights).items()
        }
        state = {spec.name: tensors[f"state.{spec.name}"] for spec in manifest.signature.state}
        super().__init__(manifest.signature, state)
        methods = manifest.details["methods"]
        self._functions = {name: each["function"] for name, each in methods.items()}
        self._weights = {
            name: [tensors[x] for x in each["weights"]] for name, each in methods.items()
        }
        self._idle_vms = [self._new_vm()]

    def _new_vm(self) -> dict[str, Any]:
        """Returns the methods of a new virtual machine, which can run one call at a time."""
        vm = self._library["vm_load_executable"]()
        devices = [_CPU, 0, _POOLED_ALLOCATOR]
        if self._device == "cuda":
            devices = [_CUDA, torch.cuda.current_device(), _POOLED_ALLOCATOR, *devices]
        vm["vm_initialization"](*devices)
        if self._instrument:
            vm["set_instrument"](self._instrument)
        return {name: vm[function] for name, function in self._functions.items()}

    def copy_state(self, state: State) -> dict[str, Any]:
        return dict(state)  # Calls replace these tensors, and never write to them.

    def run(
        self, method: MethodSignature, state: list[Any], inputs: list[torch.Tensor]
    ) -> list[Any]:
        if self._device == "cpu":
            use_threads(self._threads or torch.get_num_threads())
        arguments = [*state, *map(_to_tvm, method.inputs, inputs), *self._weights[method.name]]
        try:
            vm = self._idle_vms.pop()
        except IndexError:
            vm = self._new_vm()
        try:
            results = list(vm[method.name](*arguments))
        except ValueError as error:  # The checks in the compiled code raise this type.
            raise InputError(f"{method.name}: {error}") from None
        self._idle_vms.append(vm)
        return [*map(_from_tvm, method.outputs, results), *results[len(method.outputs) :]]


def load(
    manifest: Manifest, folder: Path, threads: int | None, instrument: Instrument | None = None
) -> _Program:
    preflight.check_version(manifest, "tvm", _load_runtime())
    if manifest.target.device == "cuda":
        tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime_cuda", "RTLD_GLOBAL")
    return _Program(manifest, folder, threads, instrument)


def _to_tvm(spec: TensorSpec, tensor: torch.Tensor) -> Any:
    """Returns a view for TVM, whose tensors are row-major: channels_last moves the channel axis."""
    return tvm_ffi.from_dlpack(tensor.movedim(1, -1) if spec.layout == "channels_last" else tensor)


def _from_tvm(spec: TensorSpec, tensor: Any) -> torch.Tensor:
    result = torch.from_dlpack(tensor)
    if result.is_cuda:
        # TVM's pool would reuse the memory while the caller's streams still read it.
        result = result.clone()
    return result.movedim(-1, 1) if spec.layout == "channels_last" else result


@functools.cache
def _load_runtime() -> str:
    """Loads TVM's runtime library, and returns its version."""
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
    # A forked child inherits the thread pool, but not its threads.
    os.register_at_fork(after_in_child=_forget_pool)
    return importlib.metadata.version("apache-tvm")


@functools.cache
def _load_library(code: bytes) -> Any:
    """Loads a library from a memory file that is never closed.

    If a path were used twice, dlopen would return the code that it held the first time.
    """
    descriptor = memory_file("tvm_module")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    loader = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
    return loader(f"/proc/self/fd/{descriptor}", "so")


def use_threads(count: int) -> None:
    """Sets the size of this thread's TVM thread pool.

    By default the pool takes half of the CPUs, and pins the calling thread to those.
    """
    count = 1 if getattr(_this_thread, "lost_pool", False) else count
    if getattr(_this_thread, "count", None) != count:
        cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
        tvm_ffi.get_global_func("runtime.config_threadpool")(_THREADS_SHARE_CPUS, count, cpus)
        _this_thread.count = count


def _forget_pool() -> None:
    _this_thread.lost_pool = hasattr(_this_thread, "count")
