"""What a model's methods take and return. docs/reference/formats.md describes the JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Self

from torch_artifacts.pytree import TreeSpec

_FLOATS = ("bfloat16", "float16", "float32", "float64")
DTYPE_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", *_FLOATS)
PRECISIONS = ("bfloat16", "float16", "tf32", "float32", "float64")  # Least precise first.


def dtype_name(dtype: Any) -> str:
    """Returns the name of a dtype of torch's or NumPy's, such as "float32"."""
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class Dim:
    """A size that may differ from call to call. Both bounds are inclusive."""

    min: int
    typical: int
    max: int


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of length `scale * dim + offset`."""

    dim: str
    scale: int = 1
    offset: int = 0

    def length(self, size: int) -> int:
        return self.scale * size + self.offset

    def __str__(self) -> str:
        text = self.dim if self.scale == 1 else f"{self.scale}*{self.dim}"
        return f"{text}{self.offset:+d}" if self.offset else text


@dataclasses.dataclass(frozen=True)
class UnknownAxis:
    """An output's axis whose length is known only after the call, such as that of `x[mask]`."""

    max: int | None = None  # An upper bound, if one is known.

    def __str__(self) -> str:
        return "?" if self.max is None else f"<={self.max}"


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """An input, output or state tensor."""

    name: str
    dtype: str
    shape: tuple[int | Axis | UnknownAxis, ...]
    layout: str = "contiguous"  # Or "channels_last".

    def shape_at(self, sizes: Mapping[str, int]) -> list[int]:
        """Returns the shape of an input or a state tensor, given a size for each dim."""
        return [
            axis.length(sizes[axis.dim]) if isinstance(axis, Axis) else axis
            for axis in self.shape
            if not isinstance(axis, UnknownAxis)
        ]

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Returns the strides, in elements, of this shape in the spec's layout."""
        innermost_first = list(reversed(range(len(shape))))
        if self.layout == "channels_last":
            innermost_first = [1, *innermost_first[:-2], 0]
        strides = [0] * len(shape)
        stride = 1
        for axis in innermost_first:
            strides[axis] = stride
            stride *= max(shape[axis], 1)
        return tuple(strides)

    def shape_text(self) -> str:
        return f"({', '.join(map(str, self.shape))})"

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> Self:
        if spec["dtype"] not in DTYPE_NAMES or spec["layout"] not in (
            "contiguous",
            "channels_last",
        ):
            raise ValueError(f"'{spec['name']}' has an unknown dtype or layout")
        return cls(spec["name"], spec["dtype"], tuple(map(_axis, spec["shape"])), spec["layout"])


def _axis(axis: Any) -> int | Axis | UnknownAxis:
    if not isinstance(axis, dict):
        return int(axis)
    return Axis(**axis) if "dim" in axis else UnknownAxis(**axis)


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a method. `position` is None if it is keyword-only."""

    name: str
    position: int | None
    tree: TreeSpec


@dataclasses.dataclass(frozen=True)
class MethodSignature:
    """One method. `inputs` and `outputs` are the leaves of `parameters` and `result`."""

    name: str
    parameters: tuple[Parameter, ...]
    result: TreeSpec
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: tuple[str, ...] = ()  # The model's state that this method reads or writes.

    def dim_names(self) -> list[str]:
        axes = (axis for spec in self.inputs for axis in spec.shape if isinstance(axis, Axis))
        return list(dict.fromkeys(axis.dim for axis in axes))

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "inputs": [dataclasses.asdict(spec) for spec in self.inputs],
            "outputs": [dataclasses.asdict(spec) for spec in self.outputs],
            "state": list(self.state),
            "parameters": [
                {"name": each.name, "position": each.position, "nest": each.tree.to_json()}
                for each in self.parameters
            ],
            "result": self.result.to_json(),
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
        )


@dataclasses.dataclass(frozen=True)
class Signature:
    """A model's methods, with the dims and state that they share."""

    dims: Mapping[str, Dim]
    state: tuple[TensorSpec, ...]
    methods: Mapping[str, MethodSignature]

    def to_json(self) -> dict[str, Any]:
        return {
            "dims": {name: dataclasses.asdict(dim) for name, dim in self.dims.items()},
            "state": [dataclasses.asdict(spec) for spec in self.state],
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
