"""A method that also takes torch tensors. It returns such tensors if any input is one."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_artifacts import arrays, tensors
from torch_artifacts.arguments import check_inputs
from torch_artifacts.errors import InputError
from torch_artifacts.guard_cache import GuardCache
from torch_artifacts.method import Method
from torch_artifacts.signature import TensorSpec


class TensorMethod(Method):
    def __init__(self, device: torch.device, backend_uses_torch: bool, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._device, self._backend_uses_torch = device, backend_uses_torch
        self._guards = GuardCache()

    def call_flat(self, inputs: Sequence[Any]) -> list[Any]:
        if torch.compiler.is_exporting() or not self._guards.matches(inputs):
            has_tensor = any(isinstance(each, torch.Tensor) for each in inputs)
            if inputs and not has_tensor and self._device.type == "cpu":
                return super().call_flat(inputs)
            if torch.is_autocast_enabled(self._device.type):
                # Autocast would change the dtype of what torch's kernels pass to compiled code.
                with torch.autocast(self._device.type, enabled=False):
                    return self.call_flat(inputs)
            inputs = self._checked(inputs)
        outputs = self._run([*inputs])
        if self._backend_uses_torch:
            return outputs
        return list(map(tensors.from_array, self.signature.outputs, outputs))

    def _run_on_arrays(self, inputs: list[arrays.Array]) -> list[arrays.Array]:
        if not self._backend_uses_torch:
            return self._run(inputs)
        outputs = self.call_flat(list(map(_as_tensor, self.signature.inputs, inputs)))
        return list(map(tensors.to_array, outputs))

    def _destination(self, spec: TensorSpec, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return super()._destination(spec, value)
        if any(
            length > 1 and not step
            for length, step in zip(value.shape, value.stride(), strict=True)
        ):
            raise InputError(f"input '{spec.name}' is expanded, but the model changes it in place")
        return value.detach()

    def _checked(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """Returns the inputs as tensors in their compiled layout, or raises InputError."""
        specs = self.signature.inputs
        try:
            if torch.jit.is_tracing() or torch.compiler.is_exporting():
                raise InputError("a trace would keep this one result. Use torchscript_module.")
            given = check_inputs(self.signature, self._dims, inputs, self._checked_tensor)
        except InputError as error:
            raise self._named(error) from None
        ready = list(map(tensors.in_layout, specs, given))
        # A guard on no tensors could not detect autocast or tracing.
        if ready and all(before is after for before, after in zip(inputs, ready, strict=True)):
            self._guards.add(ready)
        return ready

    def _checked_tensor(self, spec: TensorSpec, value: Any) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            if self._device.type == "cuda" and arrays.is_off_the_cpu(value):
                value = torch.from_dlpack(value)
            else:
                value = _as_tensor(spec, arrays.checked(spec, value))
                value = value if value.dim() else value.to(self._device)  # It was a number.
        if not value.is_nested and spec.is_absent(value.shape):
            value = value.to(self._device)
        return tensors.checked(spec, value, self._device)


def _as_tensor(spec: TensorSpec, array: arrays.Array) -> torch.Tensor:
    # torch takes neither negative strides nor unaligned elements.
    needs_copy = min(array.strides, default=0) < 0 or not array.flags.aligned
    return tensors.from_array(spec, array.copy() if needs_copy else array)
