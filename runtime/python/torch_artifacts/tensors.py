"""Checks and converts torch tensors. arrays.py does the same for NumPy's arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts import arrays
from torch_artifacts.arguments import check_inputs
from torch_artifacts.errors import InputError
from torch_artifacts.signature import DTYPE_NAMES, Dim, MethodSignature, TensorSpec, dtype_name

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in DTYPE_NAMES}
_CPU = torch.device("cpu")


def from_array(spec: TensorSpec, array: arrays.Array) -> torch.Tensor:
    """Returns a tensor that shares the array's memory. No stride may be negative."""
    tensor = torch.from_numpy(arrays.writable(array))
    return tensor.view(torch.bfloat16) if spec.dtype == "bfloat16" else tensor


def to_array(tensor: torch.Tensor) -> arrays.Array:
    """Returns an array that shares a CPU tensor's memory, which can then no longer be resized."""
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def flatten_result(
    method: MethodSignature, result: Any, inputs: Sequence[torch.Tensor] = ()
) -> list[torch.Tensor]:
    """Returns the flat outputs of a call, given its result and its flat inputs afterwards."""
    leaves: list[Any] = []
    method.result.flatten(result, "output", leaves)
    return [*map(_as_tensor, leaves), *method.updated(inputs)]


def _as_tensor(leaf: Any) -> torch.Tensor:
    """Returns the leaf as a tensor. A Python number keeps its full precision."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)


def check_tensors(
    method: MethodSignature,
    dims: Mapping[str, Dim],
    leaves: Sequence[Any],
) -> None:
    """Raises InputError unless each leaf has its input's dtype and an allowed shape, on the CPU."""
    check_inputs(method, dims, leaves, checked)


def in_layout(spec: TensorSpec, tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor with exactly the spec's strides. It is copied only if necessary."""
    if tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    shape = tensor.shape
    strides = spec.strides(shape)
    actual = tensor.stride()
    if actual == strides:
        return tensor
    # Set the strides of axes of length 1 too, since convolutions infer the layout from them.
    if all(length == 1 or a == b for length, a, b in zip(shape, actual, strides, strict=True)):
        return tensor.as_strided(shape, strides)
    copy = torch.empty_strided(shape, strides, dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor)


def checked(spec: TensorSpec, tensor: Any, device: torch.device = _CPU) -> torch.Tensor:
    """Returns the tensor, or raises InputError unless it is dense and has that dtype and device."""
    if not isinstance(tensor, torch.Tensor):
        problem = f"must be a torch.Tensor, got {type(tensor).__name__}"
    elif tensor.dtype is not DTYPES[spec.dtype]:
        problem = f"must be {spec.dtype}, got {dtype_name(tensor.dtype)}"
    elif tensor.device != device:
        problem = f"must be on {device}, got {tensor.device}"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        problem = "must be a dense tensor, got a sparse or nested one"
    else:
        return tensor
    raise InputError(f"input '{spec.name}' {problem}")
