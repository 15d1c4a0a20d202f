"""Undoes a failed call, for back ends that update their state in place.

Copying the state before each call would cost more than the call, if that writes one row of a large
KV cache. So the state is copied only now and then, and the inputs of the calls since are kept.
The next call after a failure first restores the copy, and makes those calls again.
"""

import math
import time
from typing import TYPE_CHECKING, Any

import torch

from torch_artifacts.signature import DTYPES, Signature

if TYPE_CHECKING:
    from torch_artifacts.backends import Session

# For each byte of state, how long calls may run between two copies. Copying then takes about 2% of
# the time. Keep runtime/cc/torch_artifacts/recovery.cc in step.
_SECONDS_A_BYTE = 25e-9
_BYTES_A_TENSOR = 512  # Besides its elements.


def recoverable(session: "Session", signature: Signature) -> "Session":
    """Returns a session whose failed calls leave the state as it was."""
    return _Recoverable(session, signature) if signature.state else session


class _Recoverable:
    def __init__(self, session: "Session", signature: Signature) -> None:
        self._session = session
        self._state_bytes = sum(
            math.prod(spec.shape_at({})) * DTYPES[spec.dtype].itemsize for spec in signature.state
        )
        self._start_from(None)

    def _start_from(self, snapshot: Any) -> None:
        """None stands for the initial state, which needs no copy."""
        self._snapshot = snapshot
        self._calls: list[tuple[str, list[torch.Tensor]]] = []
        self._bytes, self._seconds = 0, 0.0
        self._has_failed = False

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._has_failed:
            # A new copy, so that a stream of bad requests does not repeat the same calls.
            self._start_from(self.snapshot())
        self._has_failed = True  # Until the call is both made and recorded.
        start = time.perf_counter()
        outputs = self._session.run(method, inputs)
        self._seconds += time.perf_counter() - start
        self._bytes += _BYTES_A_TENSOR + sum([each.nbytes + _BYTES_A_TENSOR for each in inputs])
        if self._bytes > self._state_bytes or self._seconds > self._state_bytes * _SECONDS_A_BYTE:
            self._start_from(self._session.snapshot())
        else:
            self._calls.append((method, [each.clone() for each in inputs]))
        self._has_failed = False
        return outputs

    def reset(self) -> None:
        self._session.reset()
        self._start_from(None)

    def snapshot(self) -> Any:
        if self._has_failed:
            with torch.inference_mode(False):
                self._recover()
        return self._session.snapshot()

    def _recover(self) -> None:
        if self._snapshot is None:
            self._session.reset()
        else:
            self._session.restore(self._snapshot)
        for method, inputs in self._calls:
            self._session.run(method, inputs)

    def restore(self, snapshot: Any) -> None:
        self._session.restore(snapshot)
        self._start_from(snapshot)
