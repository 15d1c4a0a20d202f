"""Test cases: calls and their expected outputs. docs/reference/formats.md describes the file.

Without torch, cases can be read but not made, and their tensors are NumPy arrays.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import safetensors

from torch_artifacts import arrays, limits
from torch_artifacts.optional_torch import HAS_TORCH
from torch_artifacts.signature import dtype_name

if TYPE_CHECKING or HAS_TORCH:
    import safetensors.torch
    import torch

FORMAT_VERSION = 1
_METADATA_KEY = "rules_torch_export"


class CasesError(ValueError):
    """The file does not hold cases that this version can read."""


@dataclasses.dataclass(frozen=True)
class Expected:
    """An expected output: all of its elements in row-major order, or those at `indices`."""

    name: str
    shape: list[int]
    values: torch.Tensor
    indices: torch.Tensor | None = None
    rounding_error: float = 0  # How far simulated rounding moved any element, if that was measured.

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, *, max_elements: int | None = None) -> Self:
        values = tensor.detach().reshape(-1)
        if max_elements is None or len(values) <= max_elements:
            return cls(name, list(tensor.shape), values.clone())
        # Evenly spaced samples could all fall in one column.
        drawn = torch.randint(
            len(values), (max_elements - 2,), generator=torch.Generator().manual_seed(0)
        )
        indices = torch.cat([drawn, torch.tensor([0, len(values) - 1])]).unique()
        return cls(name, list(tensor.shape), values[indices], indices)


@dataclasses.dataclass(frozen=True)
class Call:
    """One call. `inputs` is None if they were too large to store; `recipe` then recreates them."""

    method: str
    inputs: Mapping[str, torch.Tensor] | None
    outputs: list[Expected]
    recipe: Mapping[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class Case:
    """Calls that are made in order, starting from the initial state."""

    name: str
    calls: list[Call]
    stored: bool = False  # Whether it came from the references file, and not from this build.


@dataclasses.dataclass
class CaseFile:
    cases: list[Case] = dataclasses.field(default_factory=list)
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)  # Maps a case to the reason.
    problems: list[str] = dataclasses.field(default_factory=list)  # Faults in the references.

    def write(self, path: Path) -> None:
        tensors: dict[str, torch.Tensor] = {}

        def key(tensor: torch.Tensor) -> str:
            """Adds the tensor to the file, and returns the key by which the JSON refers to it."""
            name = f"{len(tensors):05d}"
            tensors[name] = tensor.clone(memory_format=torch.contiguous_format)
            return name

        def output_json(output: Expected) -> dict[str, Any]:
            values = key(output.values)
            indices = None if output.indices is None else key(output.indices)
            fields = {"name": output.name, "shape": output.shape, "values": values}
            measured = {"rounding_error": output.rounding_error} if output.rounding_error else {}
            return fields | {"indices": indices} | measured

        def call_json(call: Call) -> dict[str, Any]:
            inputs = None
            if call.inputs is not None:
                inputs = [{"name": name, "values": key(x)} for name, x in call.inputs.items()]
            fields = {"method": call.method, "inputs": inputs, "recipe": call.recipe}
            return fields | {"outputs": list(map(output_json, call.outputs))}

        cases = [
            {"name": case.name, "stored": case.stored, "calls": list(map(call_json, case.calls))}
            for case in self.cases
        ]
        content = {"format_version": FORMAT_VERSION, **vars(self), "cases": cases}
        # One key only: safetensors writes several in an order that changes from run to run.
        safetensors.torch.save_file(tensors, path, {_METADATA_KEY: json.dumps(content)})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            if Path(path).stat().st_size > limits.CASE_FILE_BYTES:
                raise ValueError(
                    f"it is larger than the limit of {limits.CASE_FILE_BYTES >> 20} MiB"
                )
            if not HAS_TORCH:
                arrays.public_dtype("bfloat16")  # This teaches NumPy the name of that dtype.
            with safetensors.safe_open(path, "pt" if HAS_TORCH else "np") as file:
                content = limits.parse_json((file.metadata() or {})[_METADATA_KEY])
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if content["format_version"] != FORMAT_VERSION:
                raise CasesError(
                    f"it has format version {content['format_version']!r}, and this release of "
                    f"rules_torch_export reads version {FORMAT_VERSION}"
                )
            cases = [
                Case(case["name"], [_call(each, tensors) for each in case["calls"]], case["stored"])
                for case in content["cases"]
            ]
            for case in cases:
                if not case.calls:
                    raise ValueError(f"'{case.name}' has no call")
            return cls(cases, dict(content["skipped"]), list(content["problems"]))
        except CasesError:
            raise
        except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
            raise CasesError(f"it is not a file of cases ({error})") from error


def _call(call: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> Call:
    outputs = [
        Expected(
            output["name"],
            output["shape"],
            tensors[output["values"]],
            None if output["indices"] is None else tensors[output["indices"]],
            float(output.get("rounding_error", 0)),
        )
        for output in call["outputs"]
    ]
    for output in outputs:
        if not math.isfinite(output.rounding_error):
            raise ValueError(f"the rounding error of '{output.name}' is not finite")
        if not _fits_its_shape(output):
            raise ValueError(f"the values of '{output.name}' do not fit its shape")
    inputs = call["inputs"]
    if inputs is not None:
        inputs = {each["name"]: tensors[each["values"]] for each in inputs}
    return Call(call["method"], inputs, outputs, call["recipe"])


def _fits_its_shape(output: Expected) -> bool:
    """Returns whether the values match the shape. If not, a comparison might check nothing."""
    if not all(type(length) is int and 0 <= length < 2**63 for length in output.shape):
        return False
    numel, indices = math.prod(output.shape), output.indices
    if indices is None:
        return output.values.shape == (numel,)
    return (
        dtype_name(indices.dtype) == "int64"
        and indices.shape == output.values.shape == (math.prod(indices.shape),) != (0,)
        and 0 <= int(indices.min()) <= int(indices.max()) < numel
    )
