"""Manages what TVM keeps outside any one artifact: its runtime, libraries and the thread pool.

It loads TVM's runtime alone. Importing `tvm` would bring in the compiler.
"""

import ctypes
import functools
import importlib.metadata
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from torch_artifacts import cpus
from torch_artifacts.backends.memory_file import memory_file
from torch_artifacts.optional_torch import HAS_TORCH

# tvm_ffi imports ml_dtypes if it can. That takes half a second, and we pass it no such arrays.
# A process that has torch starts slowly anyway, and may use tvm_ffi for other things.
_is_hidden = not HAS_TORCH and sys.modules.setdefault("ml_dtypes", None) is None  # type: ignore[arg-type]
try:
    import tvm_ffi
finally:
    if _is_hidden:
        del sys.modules["ml_dtypes"]

_THREADS_SHARE_CPUS = -3
_LOADING = threading.Lock()
_libraries: dict[bytes, "Library"] = {}
_pool: Any = None  # The library whose copy of the thread pool serves the process.


class _ThisThread(threading.local):
    threads = 0  # The count that our pool was last given.
    stock_threads = 0  # Likewise for TVM's own pool.
    has_lost_stock_pool = False


_this_thread = _ThisThread()


@functools.cache
def load_runtime() -> str:
    """Loads TVM's runtime library, and returns its version."""
    tvm_ffi.libinfo.load_lib_ctypes("apache-tvm", "tvm_runtime", "RTLD_GLOBAL")
    return importlib.metadata.version("apache-tvm")


def load_library(code: bytes) -> "Library":
    with _LOADING:
        if code not in _libraries:
            _libraries[code] = Library(code)
        return _libraries[code]


class Library:
    """Code that is never unloaded. Call `use_threads` on a thread before it calls the module."""

    def __init__(self, code: bytes) -> None:
        global _pool
        # The file is never closed. If a path were used twice, dlopen would return the first code.
        descriptor = memory_file("tvm_module")
        with open(descriptor, "wb", closefd=False) as file:
            file.write(code)
        path = f"/proc/self/fd/{descriptor}"
        self.module = tvm_ffi.get_global_func("ffi.Module.load_from_file.so")(path, "so")
        # Python has no native code of ours, so each library brings tvm_pool.cc. All use the first.
        symbols = ctypes.PyDLL(path)
        if not _pool and hasattr(symbols, "torch_artifacts_parallel_launch"):
            _pool = symbols
        self.use_threads: Callable[[int], None] = _use_threads
        if not hasattr(symbols, "__TVMBackendParallelLaunch"):  # It has no parallel loop.
            self.use_threads = lambda _: None
        elif _pool:
            launch = ctypes.cast(_pool.torch_artifacts_parallel_launch, ctypes.c_void_p)
            ctypes.c_void_p.in_dll(symbols, "__TVMBackendParallelLaunch").value = launch.value
        else:  # An artifact of format 1 brings no pool.
            self.use_threads = use_stock_threads


def _use_threads(count: int) -> None:
    if _this_thread.threads != count:
        _pool.torch_artifacts_use_threads(count, cpus.available())
        _this_thread.threads = count


def use_stock_threads(count: int) -> None:
    """Sets the size of TVM's own pool, of which each calling thread has one.

    By default that pool takes half of the CPUs, and pins the calling thread to those.
    """
    count = 1 if _this_thread.has_lost_stock_pool else count
    if _this_thread.stock_threads != count:
        allowed = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
        tvm_ffi.get_global_func("runtime.config_threadpool")(_THREADS_SHARE_CPUS, count, allowed)
        _this_thread.stock_threads = count


def _after_fork() -> None:
    # The child inherits TVM's own pool, but not its threads.
    _this_thread.has_lost_stock_pool = bool(_this_thread.stock_threads)


os.register_at_fork(after_in_child=_after_fork)
