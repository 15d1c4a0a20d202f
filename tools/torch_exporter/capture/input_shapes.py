"""Infers which axes depend on which dim, by calling the inputs function at several sizes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts.signature import Axis, Parameter, TensorSpec, UnknownAxis, dtype_name
from torch_artifacts.tensors import DTYPES
from torch_exporter.errors import ExportError
from torch_exporter.model.user_model import UserModel


def infer_inputs(
    model: UserModel, method: str
) -> tuple[tuple[Parameter, ...], tuple[TensorSpec, ...]]:
    """Returns the method's parameters, and a spec for each tensor in them."""
    dims = {name: model.spec.dims[name] for name in model.dims_of(method)}

    def probe(sizes: Mapping[str, int]) -> tuple[tuple[Parameter, ...], dict[str, torch.Tensor]]:
        return model.inputs(method, sizes, 0).describe(getattr(model.module, method))

    smallest = {name: dim.min for name, dim in dims.items()}
    parameters, base = probe(smallest)

    def probe_alike(sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
        found, tensors = probe(sizes)
        kinds = [[(t.dtype, t.dim()) for t in each.values()] for each in (base, tensors)]
        if found != parameters or kinds[0] != kinds[1]:
            raise ExportError(
                f"the inputs of '{method}' differ between {smallest} and {dict(sizes)} in their "
                "structure, constants, dtypes or ranks. Only the lengths of axes may follow `dims`."
            )
        return tensors

    shapes: dict[str, list[Any]] = {name: list(tensor.shape) for name, tensor in base.items()}
    for dim_name, dim in dims.items():
        if dim.min == dim.max:
            continue
        for name, tensor in probe_alike(smallest | {dim_name: dim.min + 1}).items():
            for index, (low, high) in enumerate(zip(base[name].shape, tensor.shape, strict=True)):
                if high > low:
                    scale = high - low
                    shapes[name][index] = Axis(dim_name, scale, low - scale * dim.min)

    # Layouts cannot be told apart while axes have length 1, so these tensors are larger.
    larger = {name: max(dim.typical, min(dim.min + 1, dim.max)) for name, dim in dims.items()}
    specs = tuple(
        spec_of(name, tensor, tuple(shapes[name])) for name, tensor in probe_alike(larger).items()
    )
    for sizes in (larger, *(smallest | {name: dim.max} for name, dim in dims.items())):
        for spec, tensor in zip(specs, probe_alike(sizes).values(), strict=True):
            if spec.shape_at(sizes) != list(tensor.shape):
                raise ExportError(
                    f"input '{spec.name}' of '{method}' has shape {list(base[spec.name].shape)} at "
                    f"{smallest} and {list(tensor.shape)} at {sizes}. Each axis must be fixed, or "
                    "be `a * dim + b` for one dim; give any other axis a dim of its own."
                )
    return parameters, specs


def spec_of(
    name: str, tensor: torch.Tensor, shape: tuple[int | Axis | UnknownAxis, ...]
) -> TensorSpec:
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
