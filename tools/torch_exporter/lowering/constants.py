"""Computes tensors during tracing, so that they become constants of the traced program."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily  # It has no public name.
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing


@contextlib.contextmanager
def constant_folding(*sizes: Any) -> Iterator[None]:
    """Runs operators eagerly instead of tracing them, unless one of `sizes` is symbolic."""
    if not all(isinstance(each, int) for each in sizes):
        yield
        return
    with disable_proxy_modes_tracing(), unset_fake_temporarily(), torch._C.DisableTorchFunction():
        yield
