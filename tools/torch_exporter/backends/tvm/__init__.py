"""The TVM back end: a shared library with a function for each method, and a file of weights.

This package adapts the exporter to the kernel compiler, `torch_kernels`. compiling.py drives
methods.py, which decomposes each method (decomposition.py) and lowers its nodes (translation.py).
linking.py runs the resulting weight plan on a checkpoint. tuning.py is the `.tune` command.
"""

import contextlib
from collections.abc import Iterator

from torch_exporter.errors import ExportError
from torch_kernels.errors import KernelError


@contextlib.contextmanager
def as_export_errors() -> Iterator[None]:
    """Turns the kernel compiler's errors into the exporter's, with the same message and cause."""
    try:
        yield
    except KernelError as error:
        raise ExportError(str(error)) from error.__cause__
