"""How an artifact's methods and tensors appear in Triton, which has one list of each per model."""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature, Signature, TensorSpec

DATA_TYPES = {
    "bfloat16": "BF16",
    "bool": "BOOL",
    "float16": "FP16",
    "float32": "FP32",
    "float64": "FP64",
    **{name: name.upper() for name in ("int8", "int16", "int32", "int64", "uint8")},
}


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of the Triton model."""

    data_type: str
    dims: tuple[int, ...]  # It has -1 for a length that varies, and leaves out any batch axis.


class Interface:
    def __init__(self, signature: Signature, is_batched: bool) -> None:
        self._methods, self.is_batched = signature.methods, is_batched
        inputs = {name: method.inputs for name, method in self._methods.items()}
        outputs = {name: method.outputs for name, method in self._methods.items()}
        # The names are those of each method's tensors, in the signature's order.
        self.input_names, self.inputs = self._merged(inputs)
        self.output_names, self.outputs = self._merged(outputs)

    def _merged(
        self, tensors: Mapping[str, Sequence[TensorSpec]]
    ) -> tuple[dict[str, list[str]], dict[str, Port]]:
        """Methods share a name only if they agree on its dtype and rank."""
        kinds = collections.defaultdict(set)
        for spec in (spec for specs in tensors.values() for spec in specs):
            kinds[spec.name].add((spec.dtype, len(spec.shape)))
        names, ports = {method: list[str]() for method in tensors}, dict[str, Port]()
        for method, spec in ((x, spec) for x, specs in tensors.items() for spec in specs):
            name = spec.name if len(kinds[spec.name]) == 1 else f"{method}.{spec.name}"
            dims = tuple(x if isinstance(x, int) and x else -1 for x in spec.shape)
            dims = dims[self.is_batched :] or (1,)
            other = ports[name].dims if name in ports else dims
            dims = tuple(x if x == y else -1 for x, y in zip(dims, other, strict=True))
            names[method].append(name)
            ports[name] = Port(DATA_TYPES[spec.dtype], dims)
        return names, ports

    def required_inputs(self, method: MethodSignature) -> set[str]:
        pairs = zip(self.input_names[method.name], method.inputs, strict=True)
        return {name for name, spec in pairs if not spec.optional}

    def method_for(self, asked: object, given: Collection[str]) -> MethodSignature:
        """Returns the method that was asked for, or else the one that takes the given inputs."""
        fitting = [
            name
            for name, method in self._methods.items()
            if self.required_inputs(method) <= set(given) <= set(self.input_names[name])
        ]
        if asked is None and fitting:
            asked = fitting[0] if len(fitting) == 1 else "forward"
        if isinstance(asked, str) and asked in fitting:
            return self._methods[asked]
        usage = ", ".join(f"{x}({', '.join(names)})" for x, names in self.input_names.items())
        raise InputError(
            f"the request has the inputs ({', '.join(given)}), but the methods are {usage}. Name "
            "one in the request parameter `method`, and send its inputs"
        )

    def to_triton(self, spec: TensorSpec, array: Array) -> Array:
        """Triton has no scalars, so one gets an axis of length 1, as does each item of a batch."""
        return array[..., None] if len(spec.shape) == self.is_batched else array

    def from_triton(self, spec: TensorSpec, array: Array) -> Array:
        return array[..., 0] if len(spec.shape) == self.is_batched else array
