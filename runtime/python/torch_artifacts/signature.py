"""What a model's methods take and return. docs/reference/formats.md describes the JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch_artifacts.axes import (
    ABSENT,
    AnyAxis,
    Axis,
    DerivedAxis,
    Dim,
    UnknownAxis,
    axis_from_json,
)
from torch_artifacts.pytree import TreeSpec

__all__ = [
    "Axis",
    "DerivedAxis",
    "Dim",
    "MethodSignature",
    "Signature",
    "TensorSpec",
    "UnknownAxis",
]

_FLOATS = ("bfloat16", "float16", "float32", "float64")
DTYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", *_FLOATS)
PRECISIONS = ("bfloat16", "float16", "tf32", "float32", "float64")  # Least precise first.


def dtype_name(dtype: Any) -> str:
    """Returns the name of a dtype of torch's or NumPy's, such as "float32"."""
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """An input, output or state tensor."""

    name: str
    dtype: str
    shape: tuple[AnyAxis, ...]
    layout: str = "contiguous"  # Or "channels_last".
    optional: bool = False  # Whether a call may pass a tensor of shape (0,), which stands for None.

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        """Returns the shape of an input or a state tensor, given a size for each dim."""
        lengths = (x.length(sizes) if isinstance(x, DerivedAxis) else x for x in self.shape)
        return [
            axis.length(sizes[axis.dim]) if isinstance(axis, Axis) else axis
            for axis in lengths
            if not isinstance(axis, UnknownAxis)
        ]

    def is_absent(self, shape: Sequence[int]) -> bool:
        return self.optional and tuple(shape) == ABSENT

    def absent(self) -> "TensorSpec":
        return TensorSpec(self.name, self.dtype, ABSENT)

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the strides, in elements, of this shape in the spec's layout."""
        innermost_first = list(reversed(range(len(shape))))
        if self.layout == "channels_last" and len(shape) > 3:
            innermost_first = [1, *innermost_first[:-2], 0]
        strides = [0] * len(shape)
        stride = 1
        for axis in innermost_first:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
        return tuple(strides)

    def shape_text(self) -> str:
        return f"({', '.join(map(str, self.shape))})"

    def to_json(self) -> dict[str, Any]:
        return {key: x for key, x in dataclasses.asdict(self).items() if x is not False}

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> Self:
        if spec["dtype"] not in DTYPE_NAMES or spec["layout"] not in (
            "contiguous",
            "channels_last",
        ):
            raise ValueError(f"'{spec['name']}' has an unknown dtype or layout")
        shape = tuple(map(axis_from_json, spec["shape"]))
        return cls(spec["name"], spec["dtype"], shape, spec["layout"], spec.get("optional", False))


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a method. `position` is None if it is keyword-only."""

    name: str
    position: int | None
    tree: TreeSpec


@dataclasses.dataclass(frozen=True)
class Variant:
    """The code for some of a method's calls. To a back end, each variant is a method of its own."""

    name: str
    dims: Mapping[str, Dim]  # The sizes that it takes.
    absent: tuple[str, ...]  # The optional inputs that its calls leave out.
    outputs: tuple[TensorSpec, ...]

    def takes(self, method: "MethodSignature", shapes: Sequence[Sequence[int]]) -> bool:
        """Whether it runs a call with these shapes, which have passed the method's checks."""
        for spec, shape in zip(method.inputs, shapes, strict=True):
            if spec.is_absent(shape) != (spec.name in self.absent):
                return False
            for axis, length in (
                () if spec.is_absent(shape) else zip(spec.shape, shape, strict=True)
            ):
                if isinstance(axis, Axis):
                    dim = self.dims[axis.dim]
                    if not axis.length(dim.min) <= length <= axis.length(dim.max):
                        return False
        return True

    def as_method(self, method: "MethodSignature") -> "MethodSignature":
        inputs = tuple(x.absent() if x.name in self.absent else x for x in method.inputs)
        return dataclasses.replace(
            method, name=self.name, inputs=inputs, outputs=self.outputs, variants=()
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"outputs": [spec.to_json() for spec in self.outputs]}

    @classmethod
    def from_json(cls, variant: Mapping[str, Any]) -> Self:
        dims = {name: Dim(**dim) for name, dim in variant["dims"].items()}
        outputs = tuple(map(TensorSpec.from_json, variant["outputs"]))
        return cls(variant["name"], dims, tuple(variant["absent"]), outputs)


@dataclasses.dataclass(frozen=True)
class MethodSignature:
    """One method. `inputs` and `outputs` are the leaves of `parameters` and `result`."""

    name: str
    parameters: tuple[Parameter, ...]
    result: TreeSpec
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[str, ...] = ()  # The model's state that this method reads or writes.
    updates: tuple[str, ...] = ()  # The inputs that it changes. Their new values end `outputs`.
    variants: tuple[Variant, ...] = ()  # There are none if one graph serves every call.

    def code_for(self, shapes: Sequence[Sequence[int]]) -> str:
        """Returns the name of the variant that runs a call, or else the method's own."""
        return next((x.name for x in self.variants if x.takes(self, shapes)), self.name)

    def updated(self, inputs: Sequence[Any]) -> list[Any]:
        """Returns those of a call's flat inputs that the method changes in place."""
        return [
            x for spec, x in zip(self.inputs, inputs, strict=False) if spec.name in self.updates
        ]

    def dim_names(self) -> list[str]:
        axes = (axis for spec in self.inputs for axis in spec.shape if isinstance(axis, Axis))
        return list(dict.fromkeys(axis.dim for axis in axes))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inputs": [spec.to_json() for spec in self.inputs],
            "outputs": [spec.to_json() for spec in self.outputs],
            "state": list(self.state),
            "parameters": [
                {"name": each.name, "position": each.position, "nest": each.tree.to_json()}
                for each in self.parameters
            ],
            "result": self.result.to_json(),
            "updates": list(self.updates),
            "variants": [each.to_json() for each in self.variants],
        }

    @classmethod
    def from_json(cls, method: Mapping[str, Any]) -> Self:
        return cls(
            name=method["name"],
            parameters=tuple(
                Parameter(each["name"], each["position"], TreeSpec.from_json(each["nest"]))
                for each in method["parameters"]
            ),
            result=TreeSpec.from_json(method["result"]),
            inputs=tuple(map(TensorSpec.from_json, method["inputs"])),
            outputs=tuple(map(TensorSpec.from_json, method["outputs"])),
            state=tuple(method["state"]),
            updates=tuple(method.get("updates", ())),
            variants=tuple(map(Variant.from_json, method.get("variants", ()))),
        )


@dataclasses.dataclass(frozen=True)
class Signature:
    """A model's methods, with the dims and state that they share."""

    dims: Mapping[str, Dim]
    state: tuple[TensorSpec, ...]
    methods: Mapping[str, MethodSignature]

    def with_variants_as_methods(self) -> "Signature":
        """Returns the signature as a back end's loader sees it."""
        methods = (
            each
            for method in self.methods.values()
            for each in [x.as_method(method) for x in method.variants] or [method]
        )
        return dataclasses.replace(self, methods={each.name: each for each in methods})

    def to_json(self) -> dict[str, Any]:
        return {
            "dims": {name: dataclasses.asdict(dim) for name, dim in self.dims.items()},
            "state": [spec.to_json() for spec in self.state],
            "methods": [method.to_json() for method in self.methods.values()],
        }

    @classmethod
    def from_json(cls, signature: Mapping[str, Any]) -> Self:
        methods = map(MethodSignature.from_json, signature["methods"])
        return cls(
            dims={name: Dim(**dim) for name, dim in signature["dims"].items()},
            state=tuple(map(TensorSpec.from_json, signature["state"])),
            methods={method.name: method for method in methods},
        )
