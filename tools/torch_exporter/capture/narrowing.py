"""Applies an artifact rule's `dims` and `methods` to its model's signature."""

import dataclasses
from collections.abc import Mapping, Sequence

from torch_artifacts.signature import Dim, MethodSignature, Signature, Variant
from torch_exporter.capture.cuts import within
from torch_exporter.errors import ExportError


def narrow(
    signature: Signature, dims: Mapping[str, Sequence[int]], methods: Sequence[str]
) -> Signature:
    """Returns the signature with `dims` as (min, typical, max), and only `methods`, if given."""
    for name in methods:
        if name not in signature.methods:
            raise ExportError(
                f"`methods` names '{name}', but the model exports {', '.join(signature.methods)}."
            )
    for name, (low, _, high) in dims.items():
        if not (dim := signature.dims.get(name)):
            # The signature leaves out a dim that the model has pinned, and has its size as an axis.
            inputs = (spec for method in signature.methods.values() for spec in method.inputs)
            if low == high and any(low in spec.shape for spec in inputs):
                continue
            raise ExportError(
                f"`dims` can narrow only {list(signature.dims)}. Set '{name}' on the model."
            )
        if low < dim.min or high > dim.max:
            raise ExportError(
                f"`dims` can only narrow the model's ranges, but widens '{name}', which is "
                f"{dim.min} to {dim.max}."
            )
    kept = {
        name: dataclasses.replace(each, variants=_narrowed(each.variants, dims))
        for name, each in signature.methods.items()
        if name in (methods or [name])
    }
    used_dims = {name for method in kept.values() for name in method.dim_names()}
    used_state = {name for method in kept.values() for name in method.state}
    return Signature(
        dims={
            name: Dim(*dims[name]) if name in dims else dim
            for name, dim in signature.dims.items()
            if name in used_dims
        },
        state=tuple(spec for spec in signature.state if spec.name in used_state),
        methods=kept,
    )


def _narrowed(
    variants: Sequence[Variant], dims: Mapping[str, Sequence[int]]
) -> tuple[Variant, ...]:
    """Returns the parts of the variants that lie within `dims`."""
    kept = []
    for variant in variants:
        ranges = {
            name: within(Dim(*dims[name]), dim.min, dim.max) if name in dims else dim
            for name, dim in variant.dims.items()
        }
        if all(dim.min <= dim.max for dim in ranges.values()):
            kept.append(dataclasses.replace(variant, dims=ranges))
    return tuple(kept)


def variants_of(method: MethodSignature, signature: Signature) -> list[Variant]:
    """Returns the method's variants, or else one that covers all of its calls."""
    dims = {name: signature.dims[name] for name in method.dim_names()}
    return list(method.variants) or [Variant(method.name, dims, (), method.outputs)]
