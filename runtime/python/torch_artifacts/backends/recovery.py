"""Rolls back a failed call, for back ends that may fail after writing to their state.

Copying a large KV cache before each call would cost more than a call that writes one row of it. So
a snapshot is taken only now and then, and the inputs of later calls are logged. The first call
after a failure restores the snapshot and replays the log.
"""

import time
from typing import Any

import numpy

from torch_artifacts import arrays
from torch_artifacts.backends.interface import Session, State
from torch_artifacts.signature import Signature

# How long calls may run between two snapshots, for each byte of state. Snapshots then take about 2%
# of the time. Keep runtime/cc/torch_artifacts/recovery.cc in sync.
_SECONDS_PER_BYTE = 25e-9
_TENSOR_OVERHEAD = 512  # The bytes that a logged tensor takes besides its elements.
_SNAPSHOT_OVERHEAD = 2**16  # Even a tiny snapshot takes as long as copying this many bytes.


def recoverable(session: Session, signature: Signature) -> Session:
    """Returns a session whose failed calls leave the state as it was."""
    return _Recoverable(session, signature) if signature.state else session


class _Recoverable:
    def __init__(self, session: Session, signature: Signature) -> None:
        self._session = session
        self._state_bytes = _SNAPSHOT_OVERHEAD + sum(map(arrays.size_in_bytes, signature.state))
        self._start_from(None)

    def _start_from(self, snapshot: State | None) -> None:
        """Starts an empty log at the snapshot. None stands for the initial state."""
        self._snapshot = snapshot
        self._log: list[tuple[str, list[Any]]] = []
        self._bytes, self._seconds = 0, 0.0
        self._has_failed = False

    def run(self, method: str, inputs: list[Any]) -> list[Any]:
        if self._has_failed:
            # Take a new snapshot, so that a run of bad requests does not replay the same log.
            self._start_from(self.snapshot())
        self._has_failed = True  # This stays set unless the call both returns and is logged.
        start = time.perf_counter()
        outputs = self._session.run(method, inputs)
        self._seconds += time.perf_counter() - start
        self._bytes += _TENSOR_OVERHEAD + sum([each.nbytes + _TENSOR_OVERHEAD for each in inputs])
        if self._bytes > self._state_bytes or self._seconds > self._state_bytes * _SECONDS_PER_BYTE:
            self._start_from(self._session.snapshot())
        else:
            self._log.append((method, list(map(_copy, inputs))))
        self._has_failed = False
        return outputs

    def reset(self) -> None:
        self._session.reset()
        self._start_from(None)

    def snapshot(self) -> State:
        if self._has_failed:
            self._recover()
        return self._session.snapshot()

    def _recover(self) -> None:
        if self._snapshot is None:
            self._session.reset()
        else:
            self._session.restore(self._snapshot)
        for method, inputs in self._log:
            self._session.run(method, inputs)

    def restore(self, snapshot: State) -> None:
        self._session.restore(snapshot)
        self._start_from(snapshot)


def _copy(value: Any) -> Any:
    """Returns a copy of an array or a tensor, in the same layout."""
    return value.copy(order="K") if isinstance(value, numpy.ndarray) else value.clone()
