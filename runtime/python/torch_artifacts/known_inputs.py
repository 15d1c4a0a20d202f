"""Recognizes inputs that are like some which passed the checks before.

This uses TorchDynamo's TensorGuards, which is private. In Python, reading the same traits takes
several times as long. A guard holds the type, dtype, device, shape and strides of each tensor, and
torch's dispatch keys: those tell sparse tensors, negated views, autocast and tracing apart.
"""

from collections.abc import Sequence
from typing import Any

import torch

_Guard: Any = torch._C._dynamo.guards.TensorGuards
_MOST_SHAPES = 4096


class KnownInputs:
    def __init__(self) -> None:
        self._guards: dict[tuple[torch.Size, ...], Any] = {}

    def has(self, inputs: Sequence[Any]) -> bool:
        try:
            # Always first: a guard aborts the process on a tensor with no shape, as a nested one.
            guard = self._guards.get(tuple([each.shape for each in inputs]))
        except (AttributeError, RuntimeError, TypeError):  # The full checks will say why.
            return False
        return guard is not None and guard.check(*inputs)

    def add(self, inputs: Sequence[torch.Tensor]) -> None:
        if len(self._guards) >= _MOST_SHAPES:
            self._guards.clear()
        guard = _Guard(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._guards[tuple(each.shape for each in inputs)] = guard
