"""Silences torch and its compilers, so that a successful action prints nothing."""

import contextlib
import faulthandler
import os
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def output_discarded() -> Iterator[None]:
    """Discards stdout and stderr, even of subprocesses and native code. A crash still shows."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    faulthandler.enable(originals[2])
    try:
        with open(os.devnull, "wb") as nowhere:
            for descriptor in originals:
                os.dup2(nowhere.fileno(), descriptor)
        yield
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        faulthandler.disable()
        for descriptor, original in originals.items():
            os.dup2(original, descriptor)
            os.close(original)
