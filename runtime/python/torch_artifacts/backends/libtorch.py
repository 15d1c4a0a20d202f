"""What back ends that run on libtorch share."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator

import torch

_AS_IT_IS = contextlib.nullcontext()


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
