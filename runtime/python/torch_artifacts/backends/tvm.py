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
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import TensorSpec

Instrument = Callable[..., None]  # The virtual machine calls it before and after each step.
_CPU, _CUDA, _POOLED_ALLOCATOR, _THREADS_SHARE_CPUS = 1, 2, 2, -3
_this_thread = threading.local()


class _Program:
    def __init__(
        self, manifest: Manifest, folder: Path, threads: int | None, instrument: Instrument | None
    ) -> None:
        self._instrument = instrument
        library, weights = (folder / file.name for file in manifest.files)
        self.signature, self._threads = manifest.signature, threads
        self._device = manifest.target.device
        self._library = _load_library(library.read_bytes())
        # Copies are aligned for vectors, and do not change when the file does.
        tensors = {
            name: tvm_ffi.from_dlpack(tensor.to(self._device, copy=True))
            for name, tensor in safetensors.torch.load_file(weights).items()
        }
        self.initial_state = {
            spec.name: tensors[f"state.{spec.name}"] for spec in self.signature.state
        }
        methods = manifest.details["methods"]
        self._functions = {name: each["function"] for name, each in methods.items()}
        self._weights = {
            name: [tensors[x] for x in each["weights"]] for name, each in methods.items()
        }
        self._idle = [self._new_machine()]

    def _new_machine(self) -> dict[str, Any]:
        """One runs one call at a time."""
        machine = self._library["vm_load_executable"]()
        devices = [_CPU, 0, _POOLED_ALLOCATOR]
        if self._device == "cuda":
            devices = [_CUDA, torch.cuda.current_device(), _POOLED_ALLOCATOR, *devices]
        machine["vm_initialization"](*devices)
        if self._instrument:
            machine["set_instrument"](self._instrument)
        return {name: machine[function] for name, function in self._functions.items()}

    def call(self, method: str, arguments: list[Any]) -> list[Any]:
        if self._device == "cpu":
            use_threads(self._threads or torch.get_num_threads())
        try:
            machine = self._idle.pop()
        except IndexError:
            machine = self._new_machine()
        try:
            results = machine[method](*arguments, *self._weights[method])
        except ValueError as error:  # From a check in the compiled code.
            raise InputError(f"{method}: {error}") from None
        self._idle.append(machine)
        return list(results)

    def new_session(self) -> "_Session":
        return _Session(self)


class _Session:
    def __init__(self, program: _Program) -> None:
        self._program = program
        self.reset()

    def reset(self) -> None:
        self.restore(self._program.initial_state)

    def snapshot(self) -> dict[str, Any]:
        return dict(self._state)  # A call replaces these tensors, and never writes to them.

    def restore(self, snapshot: dict[str, Any]) -> None:
        self._state: dict[str, Any] = dict(snapshot)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        signature = self._program.signature.methods[method]
        arguments = list(map(_to_tvm, signature.inputs, inputs))
        if signature.state:
            arguments[:0] = [self._state[name] for name in signature.state]
        results = self._program.call(method, arguments)
        if signature.state:
            self._state.update(zip(signature.state, results[len(signature.outputs) :], strict=True))
        return list(map(_from_tvm, signature.outputs, results))


def load(
    manifest: Manifest, folder: Path, threads: int | None, instrument: Instrument | None = None
) -> _Program:
    preflight.check_version(manifest, "tvm", _load_runtime())
    if manifest.target.device == "cuda":
        tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime_cuda", "RTLD_GLOBAL")
    return _Program(manifest, folder, threads, instrument)


def _to_tvm(spec: TensorSpec, tensor: torch.Tensor) -> Any:
    return tvm_ffi.from_dlpack(tensor.movedim(1, -1) if spec.layout == "channels_last" else tensor)


def _from_tvm(spec: TensorSpec, tensor: Any) -> torch.Tensor:
    result = torch.from_dlpack(tensor)
    if result.is_cuda:
        # TVM's pool would reuse the memory while the caller's streams still read it.
        result = result.clone()
    return result.movedim(-1, 1) if spec.layout == "channels_last" else result


@functools.cache
def _load_runtime() -> str:
    """Returns its version."""
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
    # A forked child has the pool, but not its threads.
    os.register_at_fork(after_in_child=_forget_pool)
    return importlib.metadata.version("apache-tvm")


@functools.cache
def _load_library(code: bytes) -> Any:
    """From memory, and for good: given a path again, dlopen would return the code it once held."""
    descriptor = memory_file("tvm_module")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(code)
    loader = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")
    return loader(f"/proc/self/fd/{descriptor}", "so")


def use_threads(count: int) -> None:
    """Left alone, TVM's pool takes half of the CPUs, and confines the calling thread to those."""
    count = 1 if getattr(_this_thread, "lost_pool", False) else count
    if getattr(_this_thread, "count", None) != count:
        cpus = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
        tvm_ffi.get_global_func("runtime.config_threadpool")(_THREADS_SHARE_CPUS, count, cpus)
        _this_thread.count = count


def _forget_pool() -> None:
    _this_thread.lost_pool = hasattr(_this_thread, "count")
