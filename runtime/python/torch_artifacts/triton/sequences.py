"""Keeps an instance of an artifact with state for each of Triton's sequences."""

import threading
import time
from typing import Any

import triton_python_backend_utils as triton

from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import InputError

# Triton counts from when a request arrives, and that may then wait for its turn.
_PATIENCE = 2


class Sequences:
    def __init__(self, artifact: Artifact, idle_seconds: float) -> None:
        self._artifact, self._idle_seconds = artifact, idle_seconds
        self._instances: dict[int, tuple[Artifact, float]] = {}  # Each with its last use.
        self._lock, self._is_closed = threading.Lock(), threading.Event()
        # Triton does not tell a model when a sequence times out.
        threading.Thread(target=self._free_idle_instances, daemon=True).start()

    def instance_for(self, request: Any) -> Artifact:
        sequence, flags = request.correlation_id(), request.flags()
        if not sequence:  # Only a warm-up request has none.
            return self._artifact.new_instance()
        with self._lock:
            instance, _ = self._instances.pop(sequence, (None, 0))
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                instance = self._artifact.new_instance()
            if instance is None:
                raise InputError(f"sequence {sequence} has timed out. Start it again")
            if not flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                self._instances[sequence] = instance, time.monotonic()
        return instance

    def close(self) -> None:
        self._is_closed.set()

    def _free_idle_instances(self) -> None:
        while not self._is_closed.wait(self._idle_seconds / 4):
            oldest = time.monotonic() - _PATIENCE * self._idle_seconds
            with self._lock:
                self._instances = {x: y for x, y in self._instances.items() if y[1] > oldest}
