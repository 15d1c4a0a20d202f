"""Runs ExecuTorch programs. A method takes its state before its inputs, and returns it last.

This uses the native module behind `executorch.runtime`, which is private. The public one imports
the whole compiler, and that takes many seconds.
"""

import contextlib
import ctypes
import functools
import importlib.metadata
import shutil
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import _C as native

from torch_artifacts import preflight
from torch_artifacts.arguments import in_layout
from torch_artifacts.backends.memory_file import memory_file
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest

# The process has one pool of threads, and a program's methods share their working memory.
_LOCK = threading.Lock()
_INVALID_ARGUMENT = "error 0x12"


class _Program:
    def __init__(self, manifest: Manifest, folder: Path, threads: int | None, traced: bool) -> None:
        self.signature = manifest.signature
        self.threads = threads
        # ExecuTorch maps the files that it is given, and would see any later change to them.
        with _LOCK, contextlib.ExitStack() as files:
            path, *data = (files.enter_context(_copied(folder / x.name)) for x in manifest.files)
            self.stock = native._load_program(
                path,
                data_path=data[0] if data else None,
                enable_etdump=traced,
                program_verification=native.Verification.InternalConsistency,
            )
            self.methods = {name: self.stock.load_method(name) for name in self.signature.methods}
            getter = manifest.details["initial_state"]
            values = self.stock.load_method(getter)([]) if getter else []
        self.state_specs = {spec.name: spec for spec in self.signature.state}
        self.initial_state = dict(zip(self.state_specs, values, strict=True))

    def execute(self, method: str, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            with _LOCK:
                if not self.threads:
                    return list(self.methods[method](arguments))
                with _thread_count(self.threads):
                    return list(self.methods[method](arguments))
        except RuntimeError as error:
            if not str(error).endswith(_INVALID_ARGUMENT):
                raise
            # Shapes and dtypes were checked, and kernels refuse no other values than these.
            raise InputError(
                f"{method}: an index is out of range, or an integer is divided by zero"
            ) from None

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
        program = self._program
        signature = program.signature.methods[method]
        if not signature.state:
            return program.execute(method, inputs)
        state = [
            in_layout(program.state_specs[name], self._state[name]) for name in signature.state
        ]
        results = program.execute(method, state + inputs)
        count = len(signature.outputs)
        self._state.update(zip(signature.state, results[count:], strict=True))
        return results[:count]


def load(
    manifest: Manifest, folder: Path, threads: int | None, *, traced: bool = False
) -> _Program:
    """`traced` has ExecuTorch record the time of each operator."""
    running = importlib.metadata.version("executorch")
    preflight.check_version(manifest, "executorch", running, later_will_do=True)
    _library("kernels_quantized")
    return _Program(manifest, folder, threads, traced)


@contextlib.contextmanager
def _copied(path: Path) -> Iterator[str]:
    """Yields the path of a copy in memory, which lasts for as long as anything has it open."""
    with path.open("rb") as original, open(memory_file(path.suffix), "wb") as copy:
        shutil.copyfileobj(original, copy)
        copy.flush()
        yield f"/proc/self/fd/{copy.fileno()}"


@contextlib.contextmanager
def _thread_count(threads: int) -> Iterator[None]:
    """ExecuTorch's own setter would free the pool under every program that is loaded."""
    library, pool = _library("threadpool"), ctypes.c_void_p(_pool_getter()())
    before = library.pthreadpool_get_threads_count(pool)
    library.pthreadpool_set_threads_count(pool, ctypes.c_size_t(threads))
    try:
        yield
    finally:
        library.pthreadpool_set_threads_count(pool, ctypes.c_size_t(before))


@functools.cache
def _pool_getter() -> Callable[[], int]:
    getter = _library("threadpool")["_ZN10executorch9extension10threadpool15get_pthreadpoolEv"]
    getter.restype = ctypes.c_void_p
    return getter


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    folder = Path(native.__file__).parents[2] / "lib"
    return ctypes.CDLL(str(folder / f"libexecutorch_{name}.so"))
