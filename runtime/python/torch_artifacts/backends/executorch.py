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
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings import _C as native

from torch_artifacts import preflight
from torch_artifacts.arguments import in_layout
from torch_artifacts.backends.memory_file import memory_file
from torch_artifacts.backends.state import BaseProgram, State
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature

# The process has one thread pool, and a program's methods share their working memory.
_LOCK = threading.Lock()
_INVALID_ARGUMENT = "error 0x12"


class _Program(BaseProgram):
    def __init__(self, manifest: Manifest, folder: Path, threads: int | None, traced: bool) -> None:
        super().__init__(manifest.signature, initial_state={})
        self._threads = threads
        # ExecuTorch mmaps its files and would see later changes to them, so it gets copies.
        with _LOCK, contextlib.ExitStack() as files:
            path, *data = (files.enter_context(_copied(folder / x.name)) for x in manifest.files)
            self.stock = native._load_program(
                path,
                data_path=data[0] if data else None,
                enable_etdump=traced,
                program_verification=native.Verification.InternalConsistency,
            )
            self._methods = {x: self.stock.load_method(x) for x in manifest.signature.methods}
            getter = manifest.details["initial_state"]
            values = self.stock.load_method(getter)([]) if getter else []
        self.initial_state = dict(zip(self.state_specs, values, strict=True))

    def copy_state(self, state: State) -> dict[str, Any]:
        return dict(state)  # Calls replace these tensors, and never write to them.

    def run(
        self, method: MethodSignature, state: list[torch.Tensor], inputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        if state:
            specs = [self.state_specs[name] for name in method.state]
            inputs = [*map(in_layout, specs, state), *inputs]
        try:
            with _LOCK:
                if not self._threads:
                    return list(self._methods[method.name](inputs))
                with _thread_count(self._threads):
                    return list(self._methods[method.name](inputs))
        except RuntimeError as error:
            if not str(error).endswith(_INVALID_ARGUMENT):
                raise
            # Shapes and dtypes were checked, and these are the only values that kernels reject.
            raise InputError(
                f"{method.name}: an index is out of range, or an integer is divided by zero"
            ) from None


def load(
    manifest: Manifest, folder: Path, threads: int | None, *, traced: bool = False
) -> _Program:
    """Returns the program. With `traced`, ExecuTorch records the time of each operator."""
    running = importlib.metadata.version("executorch")
    preflight.check_version(manifest, "executorch", running, allow_newer=True)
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
    """Resizes the thread pool temporarily.

    ExecuTorch's own setter would free the pool that every loaded program still points to.
    """
    library = _library("threadpool")
    get_pool = library._ZN10executorch9extension10threadpool15get_pthreadpoolEv
    get_pool.restype = ctypes.c_void_p
    pool = ctypes.c_void_p(get_pool())
    before = library.pthreadpool_get_threads_count(pool)
    library.pthreadpool_set_threads_count(pool, ctypes.c_size_t(threads))
    try:
        yield
    finally:
        library.pthreadpool_set_threads_count(pool, ctypes.c_size_t(before))


@functools.cache
def _library(name: str) -> ctypes.CDLL:
    folder = Path(native.__file__).parents[2] / "lib"
    return ctypes.CDLL(str(folder / f"libexecutorch_{name}.so"))
