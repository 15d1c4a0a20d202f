"""Runs ExecuTorch programs. A method takes its state before its inputs, and returns it last.

State that it updates in place comes back at the same address.
"""

import contextlib
import ctypes
import importlib.metadata
import os
import queue
import threading
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch_artifacts import arrays, cpus, preflight
from torch_artifacts.backends import BaseProgram, LoadRequest, executorch_abi
from torch_artifacts.backends.executorch_module import (
    ExecutorchError,
    MethodSpecs,
    Module,
    address_of,
)
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import sha256_of
from torch_artifacts.signature import MethodSignature, TensorSpec

_VERSION = importlib.metadata.version("executorch")
_POOL_LOCK = threading.Lock()  # The process has one thread pool, which one call uses at a time.


class _Modules:
    """Lends each call a Module. With one thread for each call, it loads more as callers overlap."""

    def __init__(
        self, request: LoadRequest, methods: Mapping[str, MethodSpecs], threads: int
    ) -> None:
        self._methods, self._mapped = methods, request.mmap
        # An open file stays readable if it is deleted or replaced.
        listed = filter(None, (request.manifest.file(x, request.cpu) for x in ("code", "weights")))
        self._files = {}
        for file in listed:
            descriptor = os.open(request.folder / file.name, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor).atexit = False
            self._files[Path(f"/proc/self/fd/{descriptor}")] = file
        self._first_change_times = self._change_times()
        self._spare = threading.Semaphore(cpus.available() - 1 if threads == 1 else 0)
        self._idle: queue.SimpleQueue[Module] = queue.SimpleQueue()
        self.give_back = self._idle.put
        self.give_back(self._load())

    def _change_times(self) -> list[int]:
        return [path.stat().st_ctime_ns for path in self._files]

    def _load(self) -> Module:
        program, data, *_ = *map(str, self._files), ""
        return Module(program, data, self._methods, mapped=self._mapped)

    def take(self) -> Module:
        """Returns a module, which the caller must `give_back`. Call it within a ThreadCount."""
        try:
            return self._idle.get_nowait()
        except queue.Empty:
            return self._load_another() or self._idle.get()

    def _load_another(self) -> Module | None:
        """Returns a new module, unless there are enough or a file has been overwritten."""
        if not self._spare.acquire(blocking=False):
            return None
        with contextlib.suppress(ExecutorchError, OSError):  # One module is enough to go on.
            times = self._change_times()
            if times == self._first_change_times or all(
                sha256_of(path) == file.sha256 for path, file in self._files.items()
            ):
                module = self._load()
                return module if self._change_times() == times else None
        return None


class _Program(BaseProgram):
    def __init__(self, request: LoadRequest) -> None:
        signature, details = request.manifest.signature, request.manifest.details
        super().__init__(signature, initial_state={})
        self.needs_recovery, getter = details["needs_recovery"], details["initial_state"]
        self._threads = request.threads or cpus.default_threads()
        methods = {getter: MethodSpecs([], signature.state)} if getter else {}
        for name, method in signature.methods.items():
            state = [self.state_specs[each] for each in method.state]
            methods[name] = MethodSpecs([*state, *method.inputs], [*method.outputs, *state])
        with ThreadCount(self._threads):
            self._modules = _Modules(request, methods, self._threads)
            module = self._modules.take()
            values = module.methods[getter]([]) if getter else []
            copies = map(arrays.copy, signature.state, values)
            self.initial_state = dict(zip(self.state_specs, copies, strict=True))
            self._modules.give_back(module)

    def run(self, method: MethodSignature, state: list[Any], inputs: list[Any]) -> list[Any]:
        with ThreadCount(self._threads):
            module = self._modules.take()
            try:
                views = module.methods[method.name](state + inputs)
                results = list(map(_copy_output, method.outputs, views))
                for name, old, new in zip(method.state, state, views[len(results) :], strict=True):
                    is_in_place = address_of(new) == address_of(old)
                    results.append(old if is_in_place else arrays.copy(self.state_specs[name], new))
                return results
            except ExecutorchError as error:
                if error.code != executorch_abi.INVALID_ARGUMENT:
                    raise
                # Shapes and dtypes were checked, and these are the only values that kernels reject.
                raise InputError(
                    f"{method.name}: an index is out of range, an integer is divided by zero, or "
                    "a check of the model fails"
                ) from None
            finally:
                self._modules.give_back(module)


def _copy_output(spec: TensorSpec, view: arrays.Array) -> arrays.Array:
    return arrays.in_logical_order(spec, arrays.in_memory_order(spec, view).copy())


def load(request: LoadRequest) -> _Program:
    preflight.check_version(request.manifest, "executorch", _VERSION, allow_newer=True)
    if ".".join(_VERSION.split(".")[:2]) not in executorch_abi.RELEASES:
        raise LoadError(
            f"This runtime works with executorch {' and '.join(executorch_abi.RELEASES)}, but this "
            f"process has {_VERSION}. Install one of those, or upgrade the runtime."
        )
    return _Program(request)


class ThreadCount:
    """A context in which ExecuTorch uses that many threads, for what this thread loads or calls.

    One thread bypasses the pool. Otherwise this holds the pool and resizes it, since ExecuTorch's
    own setter would free the one that every loaded program still points to.
    """

    def __init__(self, threads: int) -> None:
        self._library, self._threads = executorch_abi.functions(), threads

    def __enter__(self) -> None:
        if self._threads == 1:
            self._library.bypass_pool(True)
            return
        self._pool = self._library.pool()
        _POOL_LOCK.acquire()
        self._before = self._library.pool_size(self._pool)
        self._library.resize_pool(self._pool, ctypes.c_size_t(self._threads))

    def __exit__(self, *_exception: object) -> None:
        if self._threads == 1:
            self._library.bypass_pool(False)
            return
        self._library.resize_pool(self._pool, ctypes.c_size_t(self._before))
        _POOL_LOCK.release()
