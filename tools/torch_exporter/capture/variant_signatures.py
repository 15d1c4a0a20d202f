"""Describes a method whose variants may differ in the shapes of their outputs."""

import dataclasses
from collections.abc import Sequence

from torch_artifacts.axes import AnyAxis
from torch_artifacts.signature import Axis, MethodSignature, TensorSpec, UnknownAxis, Variant
from torch_exporter.errors import ExportError


def variant_names(method: str, count: int) -> list[str]:
    return [f"{method}_variant{number}" for number in range(count)] if count > 1 else [method]


def with_variants(method: MethodSignature, variants: Sequence[Variant]) -> MethodSignature:
    """Returns the method with these variants, and with outputs that describe them all."""
    outputs = []
    for specs in zip(*(each.outputs for each in variants), strict=True):
        first = specs[0]
        if other := next((each for each in specs if each.dtype != first.dtype), None):
            raise ExportError(
                f"output '{first.name}' of '{method.name}' is {first.dtype} in some calls and "
                f"{other.dtype} in others. Give it one dtype."
            )
        # The rank may differ too, as after squeeze(). The signature then shows the usual one.
        alike = [
            x for x in zip(specs, variants, strict=True) if len(x[0].shape) == len(first.shape)
        ]
        shape = tuple(_common_axis(index, alike) for index in range(len(first.shape)))
        outputs.append(dataclasses.replace(first, shape=shape))
    if len(variants) == 1:
        return dataclasses.replace(method, outputs=tuple(outputs), variants=())
    variants = [
        dataclasses.replace(each, outputs=tuple(map(_in_layout_of, outputs, each.outputs)))
        for each in variants
    ]
    return dataclasses.replace(method, outputs=tuple(outputs), variants=tuple(variants))


def _in_layout_of(public: TensorSpec, spec: TensorSpec) -> TensorSpec:
    is_alike = len(spec.shape) == len(public.shape)
    return dataclasses.replace(spec, layout=public.layout if is_alike else "contiguous")


def _common_axis(index: int, outputs: Sequence[tuple[TensorSpec, Variant]]) -> AnyAxis:
    def bounds(axis: AnyAxis, variant: Variant) -> tuple[int | None, int | None]:
        """Returns the axis's length at its dim's minimum and at its maximum."""
        if isinstance(axis, Axis):
            dim = variant.dims[axis.dim]
            return axis.length(dim.min), axis.length(dim.max)
        return (axis, axis) if isinstance(axis, int) else (None, getattr(axis, "max", None))

    def agrees(axis: AnyAxis, own: AnyAxis, variant: Variant) -> bool:
        return axis == own or (isinstance(own, int) and bounds(axis, variant) == (own, own))

    axes = [(spec.shape[index], variant) for spec, variant in outputs]
    for candidate, _ in axes:
        if all(agrees(candidate, *each) for each in axes):
            return candidate
    lengths = [x for each in axes for x in bounds(*each)[isinstance(each[0], UnknownAxis) :]]
    return UnknownAxis(None if None in lengths else max(x or 0 for x in lengths))
