"""Takes a call from its arguments to the back end. This is the hot path of every call."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.arguments import check_tensors, flatten_arguments, in_layout
from torch_artifacts.backends import Session
from torch_artifacts.errors import InputError
from torch_artifacts.forking import delay_fork
from torch_artifacts.guard_cache import GuardCache
from torch_artifacts.signature import Dim, MethodSignature


class Method:
    """One method of an artifact, bound to that instance's state."""

    def __init__(
        self,
        signature: MethodSignature,
        dims: Mapping[str, Dim],
        device: torch.device,
        session: Session,
        lock: "threading.Lock | None",
    ) -> None:
        self.signature = signature
        self._dims, self._device, self._session, self._lock = dims, device, session, lock
        is_flat = all(
            each.tree.kind == "tensor" and each.position == position
            for position, each in enumerate(signature.parameters)
        )
        self._flat_argument_count = len(signature.parameters) if is_flat else None
        self._guards = GuardCache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves: Sequence[Any] = args
        if kwargs or len(args) != self._flat_argument_count:
            try:
                leaves = flatten_arguments(self.signature, args, kwargs)
            except InputError as error:
                raise InputError(f"{self.signature.name}: {error}") from None
        outputs, result = self.call_flat(leaves), self.signature.result
        return outputs[0] if result.kind == "tensor" else result.build(iter(outputs).__next__)

    def call_flat(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Calls the method on flat tensors, ordered as the signature's `inputs` and `outputs`."""
        if torch.compiler.is_exporting() or not self._guards.matches(inputs):
            if torch.is_autocast_enabled(self._device.type):
                # Autocast would change the dtype of what torch's kernels pass to compiled code.
                with torch.autocast(self._device.type, enabled=False):
                    return self.call_flat(inputs)
            inputs = self._checked(inputs)
        with delay_fork():
            if not self._lock:
                return self._session.run(self.signature.name, [*inputs])
            with self._lock:
                return self._session.run(self.signature.name, [*inputs])

    def _checked(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Returns the inputs in their compiled layout, or raises InputError."""
        specs = self.signature.inputs
        try:
            if torch.jit.is_tracing() or torch.compiler.is_exporting():
                raise InputError("a trace would keep this one result. Use torchscript_module.")
            if len(inputs) != len(specs):
                raise InputError(f"it takes {len(specs)} tensors, got {len(inputs)}")
            check_tensors(self.signature, self._dims, inputs, self._device)
        except InputError as error:
            raise InputError(f"{self.signature.name}: {error}") from None
        ready = list(map(in_layout, specs, inputs))
        # A guard on no tensors could not detect autocast or tracing.
        if ready and all(given is each for given, each in zip(inputs, ready, strict=True)):
            self._guards.add(ready)
        return ready
