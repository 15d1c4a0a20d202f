"""The way of a call from its arguments to a back end. Every microsecond here is paid per call."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.arguments import check_tensors, flatten_arguments, in_layout
from torch_artifacts.backends import Session
from torch_artifacts.errors import InputError
from torch_artifacts.signature import Dim, MethodSignature

_MOST_REMEMBERED = 4096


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
        self._device_type = device.type
        is_flat = all(
            each.nest.kind == "tensor" and each.position == position
            for position, each in enumerate(signature.parameters)
        )
        self._plain_arguments = len(signature.parameters) if is_flat else None
        # The traits of inputs that have passed the checks, and needed no change.
        self._fitting: set[tuple[Any, ...]] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(args, kwargs)

    def call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """As calling it, with the arguments still packed."""
        if kwargs or len(args) != self._plain_arguments:
            try:
                args = flatten_arguments(self.signature, args, kwargs)
            except InputError as error:
                raise InputError(f"{self.signature.name}: {error}") from None
        outputs, result = self.call_flat(args), self.signature.result
        return outputs[0] if result.kind == "tensor" else result.build(iter(outputs).__next__)

    def call_flat(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Takes and gives tensors in the order of the signature's `inputs` and `outputs`."""
        name = self.signature.name
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise InputError(f"{name}: a trace would keep this one result. Use torchscript_module.")
        if torch.is_autocast_enabled(self._device_type):
            # It would change the dtype of what torch's own kernels hand to compiled code.
            with torch.autocast(self._device_type, enabled=False):
                return self.call_flat(inputs)
        traits = _traits(inputs)
        ready = [*inputs] if traits in self._fitting else self._checked(inputs, traits)
        if not self._lock:
            return self._session.run(name, ready)
        with self._lock:
            return self._session.run(name, ready)

    def _checked(self, inputs: Sequence[Any], traits: tuple[Any, ...] | None) -> list[torch.Tensor]:
        specs = self.signature.inputs
        try:
            if len(inputs) != len(specs):
                raise InputError(f"it takes {len(specs)} tensors, got {len(inputs)}")
            check_tensors(self.signature, self._dims, inputs, self._device)
        except InputError as error:
            raise InputError(f"{self.signature.name}: {error}") from None
        ready = list(map(in_layout, specs, inputs))
        if traits is not None and all(a is b for a, b in zip(inputs, ready, strict=True)):
            if len(self._fitting) >= _MOST_REMEMBERED:
                self._fitting.clear()
            self._fitting.add(traits)
        return ready


def _traits(inputs: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that `check_tensors` and `in_layout` look at. None unless they are plain tensors."""
    traits: tuple[Any, ...] = ()
    for x in inputs:
        if type(x) is not torch.Tensor or x.layout is not torch.strided or x.is_nested:
            return None
        traits += (x.dtype, x.shape, x.stride(), x.device, x.requires_grad, x.is_neg())
    return traits
