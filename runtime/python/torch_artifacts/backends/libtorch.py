"""Error translation and thread control for the back ends that run on libtorch."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator

import torch

from torch_artifacts import cpus
from torch_artifacts.errors import InputError

_NO_CHANGE = contextlib.nullcontext()
# The messages with which ATen's and Inductor's kernels reject an input's values. They have no
# exception type of their own. Keep libtorch.h in sync.
_INPUT_ERROR_PATTERNS = {
    "an index is out of range": r"out of (DATA )?(bounds|range)|Class values must|valid range",
    "an index or a size is out of range": r"but received|Number of elements of source",
    "an integer is divided by zero": r"ZeroDivisionError",
    "a check of the model fails": r"a check of the model|Runtime assertion failed",
    "a matrix cannot be factorized": r"linalg\.\w+: ",
}
_OMP_PAUSE_HARD = 2


def input_error(method: str, error: Exception) -> InputError | None:
    """Returns the InputError to raise instead, if an input's values caused the error."""
    # Skip the model's source, which TorchScript quotes before the message.
    message = str(error).rpartition("\nRuntimeError: ")[2]
    for cause, pattern in _INPUT_ERROR_PATTERNS.items():
        if re.search(pattern, message):
            return InputError(f"{method}: {cause}")
    return None


def thread_count(threads: int | None) -> contextlib.AbstractContextManager[None]:
    """Returns a context manager that sets torch's thread count for the calling thread only.

    None is the default, which unlike torch's own follows the cgroup's quota. torch.set_num_threads
    would also drop oneDNN's cached kernels.
    """
    current = torch.get_num_threads()
    threads = threads or min(current, cpus.available())
    return _NO_CHANGE if threads == current else _use_threads(threads)


@contextlib.contextmanager
def _use_threads(threads: int) -> Iterator[None]:
    library = _libtorch()
    before = torch.get_num_threads()
    library.omp_set_num_threads(threads)
    mkl_before = library.MKL_Set_Num_Threads_Local(threads)
    try:
        yield
    finally:
        library.omp_set_num_threads(before)
        library.MKL_Set_Num_Threads_Local(mkl_before)


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL("libtorch_cpu.so")


# A forked child would wait for OpenMP's worker threads, which it does not have. This ends them,
# and both processes start new ones when they next need them.
os.register_at_fork(before=lambda: _libtorch().omp_pause_resource_all(_OMP_PAUSE_HARD))
