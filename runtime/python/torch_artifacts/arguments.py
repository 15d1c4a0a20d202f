"""Checks a call against a method's signature. Compiled code itself checks nothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.errors import InputError
from torch_artifacts.signature import DTYPES, Axis, Dim, MethodSignature, TensorSpec, dtype_name

_CPU = torch.device("cpu")


def flatten_arguments(
    method: MethodSignature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Binds the arguments as the original method did, and returns their pytree leaves in order."""
    leaves: list[Any] = []
    used = 0
    for parameter in method.parameters:
        if parameter.position is not None and parameter.position < len(args):
            value = args[parameter.position]
        elif parameter.name in kwargs:
            value = kwargs[parameter.name]
        else:
            raise InputError(f"argument '{parameter.name}' is missing; {_usage(method)}")
        used += 1
        parameter.tree.flatten(value, parameter.name, leaves)
    if used != len(args) + len(kwargs):
        raise InputError(
            f"got {len(args)} positional arguments and the keywords {list(kwargs)}; "
            f"{_usage(method)}"
        )
    return leaves


def flatten_result(method: MethodSignature, result: Any) -> list[torch.Tensor]:
    leaves: list[Any] = []
    method.result.flatten(result, "output", leaves)
    return list(map(_as_tensor, leaves))


def _as_tensor(leaf: Any) -> torch.Tensor:
    """Returns the leaf as a tensor. A Python number keeps its full precision."""
    if isinstance(leaf, torch.Tensor):
        return leaf
    return torch.tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None)


def check_tensors(
    method: MethodSignature,
    dims: Mapping[str, Dim],
    leaves: Sequence[Any],
    device: torch.device = _CPU,
) -> None:
    """Raises InputError unless each leaf has its input's dtype, device and an allowed shape."""
    sizes: dict[str, tuple[int, str]] = {}
    for spec, tensor in zip(method.inputs, leaves, strict=True):
        _check_type_and_device(spec, tensor, device)
        shape = tensor.shape
        if len(shape) != len(spec.shape):
            raise _wrong_shape(spec, shape)
        for axis, length in zip(spec.shape, shape, strict=True):
            if not isinstance(axis, Axis):
                if axis != length:
                    raise _wrong_shape(spec, shape)
                continue
            size, remainder = divmod(length - axis.offset, axis.scale)
            if remainder:
                raise _wrong_shape(spec, shape)
            dim = dims[axis.dim]
            if not dim.min <= size <= dim.max:
                raise InputError(
                    f"dim '{axis.dim}' must be from {dim.min} to {dim.max}, "
                    f"but input '{spec.name}' makes it {size}"
                )
            first_size, first_input = sizes.setdefault(axis.dim, (size, spec.name))
            if size != first_size:
                raise InputError(
                    f"dim '{axis.dim}' ({dim.min} to {dim.max}) is {first_size} in input "
                    f"'{first_input}' but {size} in input '{spec.name}'"
                )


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


def _check_type_and_device(spec: TensorSpec, tensor: Any, device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        problem = f"must be a torch.Tensor, got {type(tensor).__name__}"
    elif tensor.dtype is not DTYPES[spec.dtype]:
        problem = f"must be {spec.dtype}, got {dtype_name(tensor.dtype)}"
    elif tensor.device != device:
        problem = f"must be on {device}, got {tensor.device}"
    elif tensor.layout is not torch.strided or tensor.is_nested:
        problem = "must be a dense tensor, got a sparse or nested one"
    else:
        return
    raise InputError(f"input '{spec.name}' {problem}")


def _wrong_shape(spec: TensorSpec, shape: Sequence[int]) -> InputError:
    return InputError(
        f"input '{spec.name}' must have shape {spec.shape_text()}, "
        f"got ({', '.join(map(str, shape))})"
    )


def _usage(method: MethodSignature) -> str:
    names = [
        each.name if each.position == index else f"{each.name}=..."
        for index, each in enumerate(method.parameters)
    ]
    return f"call it as {method.name}({', '.join(names)})"
