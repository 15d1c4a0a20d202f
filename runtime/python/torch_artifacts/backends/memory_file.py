"""Files that exist only in memory, for loaders that take nothing but a path."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(name: str) -> int:
    """Returns the descriptor of a new, empty file. conda's Python lacks os.memfd_create."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
