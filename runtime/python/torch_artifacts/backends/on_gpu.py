"""Ties a back end's program to one GPU, whichever device and stream its callers have chosen."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch

from torch_artifacts.backends.interface import Program, Session

_ALIGNMENT = 256  # In bytes, as TensorRT requires. Triton's kernels need only 16.


class OnGpu:
    uses_torch = True

    def __init__(self, load: Callable[[], Program], device: str) -> None:
        self._device = torch.device(device)
        self._lock = threading.Lock()  # An engine holds the addresses of one call at a time.
        with self.scope():
            self._program = load()

    @contextlib.contextmanager
    def scope(self) -> Iterator[torch.cuda.Stream]:
        """Switches to this GPU's default stream, and yields the caller's stream.

        Calls share state and scratch memory, so all work goes to one stream, in order. The caller's
        stream is synchronized with it before and after.
        """
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False):
            caller_stream, default = torch.cuda.current_stream(), torch.cuda.default_stream()
            if caller_stream != default:
                default.wait_stream(caller_stream)
            try:
                with torch.cuda.stream(default), torch.no_grad():
                    yield caller_stream
            finally:
                if caller_stream != default:
                    caller_stream.wait_stream(default)

    def new_session(self) -> "_Session":
        with self.scope():
            return _Session(self, self._program.new_session())


class _Session:
    def __init__(self, gpu: OnGpu, session: Session) -> None:
        self._gpu, self._session = gpu, session
        in_scope = gpu.scope()  # As a decorator, it enters a new scope for each call.
        self.reset = in_scope(session.reset)
        self.snapshot = in_scope(session.snapshot)
        self.restore = in_scope(session.restore)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        with self._gpu.scope() as caller_stream:
            aligned = [each.clone() if each.data_ptr() % _ALIGNMENT else each for each in inputs]
            outputs = self._session.run(method, aligned)
        for each in outputs:
            each.record_stream(caller_stream)
        return outputs
