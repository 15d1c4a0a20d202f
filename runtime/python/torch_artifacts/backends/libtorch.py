"""What back ends that run on libtorch share."""

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Iterator, Mapping

import torch

from torch_artifacts.errors import InputError

_AS_IT_IS = contextlib.nullcontext()
# How ATen's kernels and Inductor's refuse an input's values. Keep libtorch.h in step.
_REFUSALS = {
    "an index is out of range": r"out of (DATA )?(bounds|range)|Class values must|valid range",
    "an index or a size is out of range": r"but received|Number of elements of source",
    "an integer is divided by zero": r"ZeroDivisionError",
    "a matrix cannot be factorized": r"linalg\.\w+: ",
}
_OMP_PAUSE_HARD = 2


def input_error(method: str, error: Exception) -> InputError | None:
    """Returns the error to raise in its place, if an input's values caused it."""
    # TorchScript first quotes the model's source.
    message = str(error).rpartition("\nRuntimeError: ")[2]
    for cause, pattern in _REFUSALS.items():
        if re.search(pattern, message):
            return InputError(f"{method}: {cause}")
    return None


def copies(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: each.clone() for name, each in tensors.items()}


def thread_count(threads: int | None) -> contextlib.AbstractContextManager[None]:
    """Affects this thread alone. torch.set_num_threads would also drop oneDNN's cached kernels."""
    return _AS_IT_IS if not threads or threads == torch.get_num_threads() else _changed(threads)


@contextlib.contextmanager
def _changed(threads: int) -> Iterator[None]:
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
