"""Caches guards for inputs that passed the checks, so that matching inputs can skip them.

This uses TorchDynamo's TensorGuards, which is private, since the same checks take several times as
long in Python. A guard holds each tensor's type, dtype, device, shape, strides and dispatch keys.
The keys reveal sparse tensors, negated views, autocast and tracing.
"""

from collections.abc import Sequence
from typing import Any

import torch

_Guard: Any = torch._C._dynamo.guards.TensorGuards
_MAX_ENTRIES = 4096


class GuardCache:
    def __init__(self) -> None:
        self._guards: dict[tuple[torch.Size, ...], Any] = {}

    def matches(self, inputs: Sequence[Any]) -> bool:
        try:
            # Read the shapes first: a guard aborts the process on a nested tensor, which has none.
            guard = self._guards.get(tuple([each.shape for each in inputs]))
        except (AttributeError, RuntimeError, TypeError):  # The full checks will say why.
            return False
        return guard is not None and guard.check(*inputs)

    def add(self, inputs: Sequence[torch.Tensor]) -> None:
        if len(self._guards) >= _MAX_ENTRIES:
            self._guards.clear()
        guard = _Guard(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._guards[tuple(each.shape for each in inputs)] = guard
