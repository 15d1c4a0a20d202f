"""Checks a call against a method's signature. Compiled code itself checks nothing."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from torch_artifacts.errors import InputError
from torch_artifacts.signature import Axis, Dim, MethodSignature, TensorSpec

_Tensor = TypeVar("_Tensor")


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


def check_inputs(
    method: MethodSignature,
    dims: Mapping[str, Dim],
    inputs: Sequence[Any],
    check_type: Callable[[TensorSpec, Any], _Tensor],
) -> list[_Tensor]:
    """Returns what `check_type` makes of each input. Raises InputError for a wrong shape.

    `check_type` returns a tensor or an array, or raises InputError for a wrong dtype or device.
    """
    if len(inputs) != len(method.inputs):
        raise InputError(f"it takes {len(method.inputs)} tensors, got {len(inputs)}")
    checked: list[Any] = []
    sizes: dict[str, tuple[int, str]] = {}
    for spec, value in zip(method.inputs, inputs, strict=True):
        checked.append(check_type(spec, value))
        shape = checked[-1].shape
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
    return checked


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
