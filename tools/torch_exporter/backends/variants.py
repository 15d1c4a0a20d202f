"""Hides a method's variants from back ends, to which each is a method with dims of its own."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.signature import Axis, Dim, MethodSignature, Signature, TensorSpec, Variant
from torch_artifacts.testing.cases import Call, Case
from torch_exporter.capture import derived_axes
from torch_exporter.capture.cuts import MAX_VARIANTS, Cut, is_hopeless
from torch_exporter.capture.graph import Graph
from torch_exporter.capture.narrowing import variants_of
from torch_exporter.capture.variant_signatures import variant_names, with_variants


class Plan:
    """The variants to compile. A variant's name here is that of the captured graph it runs."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._variants = {name: variants_of(x, signature) for name, x in signature.methods.items()}
        self._cuts: list[Cut] = []

    def split(self, cut: Cut) -> bool:
        """Cuts each variant that has this dim of `for_back_end`. Returns whether that worked."""
        old = self._variants
        dims = (item for each in old.values() for x in each for item in x.dims.items())
        if not (name := next((x for x, dim in dims if self._dim_name(x, dim) == cut.dim), None)):
            return False
        self._cuts.append(public := dataclasses.replace(cut, dim=name))

        def parts(variant: Variant) -> list[Variant]:
            if name not in variant.dims or self._dim_name(name, variant.dims[name]) != cut.dim:
                return [variant]
            return [dataclasses.replace(variant, dims=x) for x in public.parts(variant.dims)]

        self._variants = {key: [x for each in old[key] for x in parts(each)] for key in old}
        fits = max(map(len, self._variants.values())) <= MAX_VARIANTS
        return fits and self._variants != old and not is_hopeless(self._cuts, self._signature.dims)

    def for_manifest(self) -> Signature:
        methods = {
            name: with_variants(method, self._renamed(name))
            for name, method in self._signature.methods.items()
        }
        return dataclasses.replace(self._signature, methods=methods)

    def for_back_end(self) -> Signature:
        """Returns a signature with no variants, and in which each axis follows at most one dim."""
        dims, methods = dict(self._signature.dims), {}
        for name, public in self.for_manifest().methods.items():
            for variant in public.variants or self._renamed(name):
                method = variant.as_method(public)
                inputs, own = derived_axes.as_dims(method.inputs, variant.dims)
                names = {x: self._dim_name(x, dim) for x, dim in own.items()}
                dims |= {names[x]: dim for x, dim in own.items()}
                inputs, outputs = (_with_dims(x, names) for x in (inputs, method.outputs))
                methods[variant.name] = dataclasses.replace(method, inputs=inputs, outputs=outputs)
        return Signature(dims, self._signature.state, methods)

    def graph(self, captured: Graph, *, is_modified: bool) -> Graph:
        """Returns a graph for `for_back_end`. Back ends change it, so each use gets a copy."""
        sources = {
            new.name: old.name
            for name, variants in self._variants.items()
            for old, new in zip(variants, self._renamed(name), strict=True)
        }
        # Methods that are left out still show which tensors are state.
        others = (
            name
            for name, x in captured.methods.items()
            if x.writes and name not in sources.values()
        )
        sources |= {f"{name} (left out)": name for name in others}
        methods, used = {}, set(captured.methods) if is_modified else set()
        for name, source in sources.items():
            get = captured.copy_of if source in used else captured.methods.__getitem__
            assert get
            methods[name] = get(source)
            used.add(source)
        return dataclasses.replace(captured, methods=methods)

    def calls(self, cases: Sequence[Case], *, for_each_variant: bool) -> list[Case]:
        """Returns the cases with each call sent to its variant, resized if none takes it.

        `for_each_variant` adds resized calls for the variants that would get none.
        """
        methods, compiled = self.for_manifest().methods, self.for_back_end()
        given = [call for case in cases for call in case.calls if call.method in methods]

        def routed(call: Call) -> Call | None:
            if call.method not in methods:
                return None
            shapes = [each.shape for each in (call.inputs or {}).values()]
            variants = self._renamed(call.method)
            if name := next(
                (x.name for x in variants if x.takes(methods[call.method], shapes)), ""
            ):
                return dataclasses.replace(call, method=name)
            return _resized(call, compiled.methods[variants[0].name], compiled.dims)

        results = [Case(case.name, list(filter(None, map(routed, case.calls)))) for case in cases]
        served = {call.method for case in results for call in case.calls}
        for call in given if for_each_variant else ():
            for name in (x.name for x in methods[call.method].variants if x.name not in served):
                if resized := _resized(call, compiled.methods[name], compiled.dims):
                    results.append(Case(name, [resized]))
        return results

    def _renamed(self, method: str) -> list[Variant]:
        variants = self._variants[method]
        names = variant_names(method, len(variants))
        return [dataclasses.replace(x, name=name) for x, name in zip(variants, names, strict=True)]

    def _dim_name(self, name: str, dim: Dim) -> str:
        return name if self._signature.dims.get(name) == dim else f"{name}_{dim.min}_to_{dim.max}"


def _with_dims(specs: Sequence[TensorSpec], names: Mapping[str, str]) -> tuple[TensorSpec, ...]:
    def renamed(axis: Any) -> Any:
        return dataclasses.replace(axis, dim=names[axis.dim]) if isinstance(axis, Axis) else axis

    return tuple(dataclasses.replace(x, shape=tuple(map(renamed, x.shape))) for x in specs)


def _resized(call: Call, method: MethodSignature, dims: Mapping[str, Dim]) -> Call | None:
    """Returns the call with its inputs cropped or repeated to the method's typical shapes."""
    assert call.inputs is not None
    inputs, sizes = {}, {name: dim.typical for name, dim in dims.items()}
    for spec in method.inputs:
        tensor, shape = call.inputs[spec.name], spec.shape_at(sizes)
        if 0 in shape:
            tensor = tensor.new_empty(shape)
        elif not tensor.numel():
            return None
        for axis, length in enumerate(shape):
            tensor = tensor.index_select(axis, torch.arange(length) % max(tensor.shape[axis], 1))
        inputs[spec.name] = tensor
    return Call(method.name, inputs, [])
