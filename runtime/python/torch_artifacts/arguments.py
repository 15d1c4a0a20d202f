"""Checks a call against a method's signature. Compiled code itself checks nothing."""

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy

from torch_artifacts import arrays
from torch_artifacts.axes import ABSENT
from torch_artifacts.errors import InputError
from torch_artifacts.signature import Axis, DerivedAxis, Dim, MethodSignature, TensorSpec

_Tensor = TypeVar("_Tensor")


def flatten_arguments(
    method: MethodSignature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """Binds the arguments as the original method did, and returns their pytree leaves in order.

    A number, or None for an optional tensor, comes back as the array that stands for it.
    """
    leaves: list[Any] = []
    used = 0
    for parameter in method.parameters:
        if parameter.position is not None and parameter.position < len(args):
            value = args[parameter.position]
        elif parameter.name in kwargs:
            value = kwargs[parameter.name]
        elif parameter.tree.kind == "optional":
            leaves.append(None)
            continue
        else:
            raise InputError(f"argument '{parameter.name}' is missing; {_usage(method)}")
        used += 1
        parameter.tree.flatten(value, parameter.name, leaves)
    if used != len(args) + len(kwargs):
        raise InputError(
            f"got {len(args)} positional arguments and the keywords {list(kwargs)}; "
            f"{_usage(method)}"
        )
    if all(hasattr(leaf, "shape") and not isinstance(leaf, numpy.generic) for leaf in leaves):
        return leaves
    nodes = (node for each in method.parameters for node in each.tree.leaves())
    kinds = (node.kind for node in nodes if node.kind != "constant")
    return list(map(_as_flat_input, kinds, method.inputs, leaves))


def _as_flat_input(kind: str, spec: TensorSpec, leaf: Any) -> Any:
    if kind == "optional" and leaf is None:
        if spec.dtype == "bfloat16" and (torch := sys.modules.get("torch")):  # NumPy lacks it.
            return torch.empty(ABSENT, dtype=torch.bfloat16)
        return numpy.empty(ABSENT, arrays.public_dtype(spec.dtype))
    if kind != "number" or not isinstance(leaf, numbers.Number):
        return leaf
    if not numpy.can_cast(numpy.asarray(leaf).dtype, spec.dtype):
        raise InputError(f"input '{spec.name}' must be a number that fits {spec.dtype}, got {leaf}")
    return numpy.asarray(leaf, spec.dtype)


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
    derived = []
    for spec, value in zip(method.inputs, inputs, strict=True):
        checked.append(check_type(spec, value))
        shape = checked[-1].shape
        if spec.optional and spec.is_absent(shape):
            continue
        if len(shape) != len(spec.shape):
            raise _wrong_shape(spec, shape)
        for axis, length in zip(spec.shape, shape, strict=True):
            if not isinstance(axis, Axis):
                if isinstance(axis, DerivedAxis):
                    derived.append((spec, shape, axis, length))
                elif axis != length:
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
    for spec, shape, axis, length in derived:
        if axis.length({name: size for name, (size, _) in sizes.items()}) != length:
            raise _wrong_shape(spec, shape)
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
