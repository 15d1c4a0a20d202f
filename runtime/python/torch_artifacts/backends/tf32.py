"""Lets torch's CUDA kernels use TF32 during a call only if the artifact was built for it.

By default cuDNN's float32 convolutions keep only 10 mantissa bits. torch's switches for this are
process-wide, so calls that agree share a setting, others wait, and the last to end restores it.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch

_CUDNN: Any = torch.backends.cudnn
_ON_CPU = cast(Any, torch.backends.mkldnn).matmul
_SWITCHES = (_CUDNN.conv, _CUDNN.rnn, torch.backends.cuda.matmul)


class _Setting:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._calls, self._is_allowed = 0, False
        self._before: list[str] = []

    @contextlib.contextmanager
    def allowed(self, is_allowed: bool) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls or self._is_allowed == is_allowed)
            if not self._calls:
                self._before = [each.fp32_precision for each in _SWITCHES]
                _switch_to(["tf32" if is_allowed else "ieee"] * len(_SWITCHES))
            self._calls, self._is_allowed = self._calls + 1, is_allowed
        try:
            yield
        finally:
            with self._changed:
                self._calls -= 1
                if not self._calls:
                    _switch_to(self._before)
                    self._changed.notify_all()


def _switch_to(precisions: list[str]) -> None:
    """Sets the switches, and also torch's legacy ones, which raise when read if they disagree."""
    convolution, _, matmul = (each == "tf32" for each in precisions)
    if matmul != (torch.backends.cuda.matmul.fp32_precision == "tf32"):
        on_cpu = _ON_CPU.fp32_precision
        level = "medium" if on_cpu == "bf16" else "high"
        torch.set_float32_matmul_precision(level if matmul else "highest")
        _ON_CPU.fp32_precision = on_cpu
    torch._C._set_cudnn_allow_tf32(convolution)
    for switch, precision in zip(_SWITCHES, precisions, strict=True):
        switch.fp32_precision = precision


allowed = _Setting().allowed
