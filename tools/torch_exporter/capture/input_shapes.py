"""Infers which axes depend on which dim, by calling the inputs function at several sizes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence

import torch

from torch_artifacts.axes import AnyAxis
from torch_artifacts.signature import Axis, DerivedAxis, Dim, Parameter, TensorSpec, dtype_name
from torch_artifacts.tensors import DTYPES
from torch_exporter.capture import derived_axes
from torch_exporter.errors import ExportError
from torch_exporter.model.user_model import UserModel


def infer_inputs(
    model: UserModel, method: str, varying: Mapping[str, type | None] = {}
) -> tuple[tuple[Parameter, ...], tuple[TensorSpec, ...]]:
    """Returns the method's parameters, and a spec for each tensor in them."""
    dims = {name: model.spec.dims[name] for name in model.dims_of(method)}
    smallest = {name: dim.min for name, dim in dims.items()}

    def probe(sizes: Mapping[str, int]) -> tuple[tuple[Parameter, ...], dict[str, torch.Tensor]]:
        return model.inputs(method, sizes, 0).describe(getattr(model.module, method), varying)

    parameters, base = probe(smallest)

    @functools.cache
    def tensors_at(*sizes: int) -> dict[str, torch.Tensor]:
        found, tensors = probe(dict(zip(dims, sizes, strict=True)))
        kinds = [[(t.dtype, t.dim()) for t in each.values()] for each in (base, tensors)]
        if found != parameters or kinds[0] != kinds[1]:
            raise ExportError(
                f"the inputs of '{method}' differ between {smallest} and "
                f"{dict(zip(dims, sizes, strict=True))} in their structure, constants, dtypes or "
                "ranks. Only numbers and the lengths of axes may follow `dims`."
            )
        return {
            name: x.to("meta") if x.is_cpu and x.layout is torch.strided else x
            for name, x in tensors.items()
        }

    # Layouts cannot be told apart while axes have length 1, so these tensors are larger.
    larger = {name: max(dim.typical, min(dim.min + 1, dim.max)) for name, dim in dims.items()}
    checked = [larger, *(smallest | {name: dim.max} for name, dim in dims.items())]

    def axis_of(name: str, index: int) -> AnyAxis:
        def length(sizes: Mapping[str, int]) -> int:
            return tensors_at(*sizes.values())[name].shape[index]

        def misfit(axis: AnyAxis, points: Sequence[Mapping[str, int]]) -> Mapping[str, int] | None:
            spec = TensorSpec(name, "", (axis,))
            return next((x for x in points if spec.shape_at(x) != [length(x)]), None)

        linear = _linear_axis(length, dims)
        if not (sizes := misfit(linear, checked)):
            return linear
        nearby = [{x: min(larger[x] + n, dim.max) for x, dim in dims.items()} for n in (1, 2, 3)]
        if (derived := derived_axes.fit(length, dims)) and not misfit(derived, checked + nearby):
            return derived
        raise ExportError(
            f"axis {index} of input '{name}' of '{method}' has length {length(smallest)} at "
            f"{smallest} and {length(sizes)} at {sizes}. An axis may be `a * dim + b`, a sum or "
            "product of two dims, or `dim // a`. Give any other axis a dim of its own."
        )

    specs = tuple(
        spec_of(name, tensor, tuple(axis_of(name, index) for index in range(tensor.dim())))
        for name, tensor in tensors_at(*larger.values()).items()
    )
    specs = tuple(dataclasses.replace(x, optional=varying.get(x.name, int) is None) for x in specs)
    _require_known_sizes(method, specs, dims)
    return parameters, specs


def _linear_axis(length: Callable[[Mapping[str, int]], int], dims: Mapping[str, Dim]) -> int | Axis:
    smallest = {name: dim.min for name, dim in dims.items()}
    for name, dim in dims.items():
        if (scale := length(smallest | {name: min(dim.min + 1, dim.max)}) - length(smallest)) > 0:
            return Axis(name, scale, length(smallest) - scale * dim.min)
    return length(smallest)


def _require_known_sizes(method: str, specs: Sequence[TensorSpec], dims: Mapping[str, Dim]) -> None:
    """Raises unless the shapes of a call's inputs tell all that the runtime must know."""
    required = (axis for spec in specs if not spec.optional for axis in spec.shape)
    known = {axis.dim: 1 for axis in required if isinstance(axis, Axis)}
    for spec in specs:
        if spec.is_absent(spec.shape_at({name: dim.min for name, dim in dims.items()})):
            raise ExportError(
                f"the optional input '{spec.name}' of '{method}' may have shape (0,), which stands "
                "for None. Start its dim at 1, or pass an empty tensor in place of None."
            )
        for axis in (axis for axis in spec.shape if isinstance(axis, DerivedAxis)):
            try:
                axis.length(known)
            except KeyError as error:
                raise ExportError(
                    f"input '{spec.name}' of '{method}' has an axis of length {axis}, but no other "
                    f"axis shows the size of dim {error}. Give that axis a dim of its own."
                ) from None


def spec_of(name: str, tensor: torch.Tensor, shape: tuple[AnyAxis, ...]) -> TensorSpec:
    """Returns the spec of a tensor, with its layout inferred from its strides."""
    if tensor.dtype not in DTYPES.values() or tensor.layout is not torch.strided:
        raise ExportError(
            f"'{name}' is {dtype_name(tensor.dtype)} with layout {tensor.layout}. Inputs, outputs "
            f"and state must be dense tensors of {', '.join(DTYPES)}."
        )
    spec = TensorSpec(name, dtype_name(tensor.dtype), shape)
    lengths, strides = ([_size_hint(n) for n in each] for each in (tensor.shape, tensor.stride()))

    def fits(candidate: TensorSpec) -> bool:
        pairs = zip(lengths, strides, candidate.strides(lengths), strict=True)
        return all(length == 1 or actual == wanted for length, actual, wanted in pairs)

    channels_last = dataclasses.replace(spec, layout="channels_last")
    is_channels_last = tensor.dim() in (4, 5) and not fits(spec) and fits(channels_last)
    return channels_last if is_channels_last else spec


def _size_hint(size: int | torch.SymInt) -> int:
    """Returns a size's value in the traced example, or 2 if it is data-dependent and has none."""
    return size if isinstance(size, int) else int(size.node.hint or 2)
