"""Ties a back end's program to one GPU, whichever device and stream its callers have chosen."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch_artifacts.backends import Program, Session

_ALIGNMENT = 256  # TensorRT's. Triton's kernels assume 16.


class OnGpu:
    def __init__(self, load: Callable[[], "Program"], device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()  # An engine holds the addresses of one call at a time.
        with self.entered():
            self._program = load()

    @contextlib.contextmanager
    def entered(self) -> Iterator[torch.cuda.Stream]:
        """All work goes to the default stream, in order, since calls share state and scratch space.

        Gives the caller's stream, which sees that work as if it were its own.
        """
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False):
            callers, default = torch.cuda.current_stream(), torch.cuda.default_stream()
            if callers != default:
                default.wait_stream(callers)
            try:
                with torch.cuda.stream(default), torch.no_grad():
                    yield callers
            finally:
                if callers != default:
                    callers.wait_stream(default)

    def new_session(self) -> "_Session":
        with self.entered():
            return _Session(self, self._program.new_session())


class _Session:
    def __init__(self, gpu: OnGpu, session: "Session") -> None:
        self._gpu, self._session = gpu, session

    def reset(self) -> None:
        with self._gpu.entered():
            self._session.reset()

    def snapshot(self) -> Any:
        with self._gpu.entered():
            return self._session.snapshot()

    def restore(self, snapshot: Any) -> None:
        with self._gpu.entered():
            self._session.restore(snapshot)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with self._gpu.entered() as callers:
            aligned = [each.clone() if each.data_ptr() % _ALIGNMENT else each for each in inputs]
            outputs = self._session.run(method, aligned)
        for each in outputs:
            each.record_stream(callers)
        return outputs
