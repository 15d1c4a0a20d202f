"""Calls an artifact on NumPy arrays, and fits a tokenizer's output to the artifact's dims."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy

from torch_artifacts import arrays
from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.optional_torch import HAS_TORCH
from torch_artifacts.signature import Axis, Dim

if TYPE_CHECKING:
    from torch_artifacts.artifact import Artifact


def call(artifact: "Artifact", name: str, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Returns a method's outputs by name. Inputs that the method does not take are left out."""
    method = artifact.method(name)
    if missing := [spec.name for spec in method.signature.inputs if spec.name not in inputs]:
        raise InputError(f"{name}: the input '{missing[0]}' is missing")
    outputs = call_flat(artifact, name, [inputs[spec.name] for spec in method.signature.inputs])
    return {spec.name: x for spec, x in zip(method.signature.outputs, outputs, strict=True)}


def call_flat(artifact: "Artifact", name: str, inputs: Sequence[Array]) -> list[Array]:
    """Calls a method on flat arrays, which are copied to and from its GPU if it has one."""
    method = artifact.method(name)
    if str(artifact.device) == "cpu" and (
        inputs or not HAS_TORCH
    ):  # Else it returns torch tensors.
        return method.call_flat(inputs)
    from torch_artifacts import tensors

    pairs = zip(method.signature.inputs, inputs, strict=True)
    given = [tensors.from_array(x, arrays.checked(x, y)).to(artifact.device) for x, y in pairs]
    results = zip(method.signature.outputs, method.call_flat(given), strict=True)
    return [tensors.to_array(y.cpu()).view(arrays.public_dtype(x.dtype)) for x, y in results]


def axis_range(artifact: "Artifact", method: str, axis: int) -> Dim:
    """Returns the lengths that an axis of the method's first input may have."""
    length = artifact.method(method).signature.inputs[0].shape[axis]
    if isinstance(length, Axis):
        return artifact.manifest.signature.dims[length.dim]
    assert isinstance(length, int)
    return Dim(length, length, length)


def fit_tokens(
    artifact: "Artifact", method: str, inputs: Mapping[str, Array], pad_token_id: int | None
) -> dict[str, Array]:
    """Pads a batch of tokens to the shortest length that the method takes, or raises InputError.

    `pad_token_id` is None if the model cannot ignore padding.
    """
    allowed, length = axis_range(artifact, method, 1), inputs["input_ids"].shape[1]
    if length > allowed.max:
        raise too_many_tokens(length, allowed.max)
    if length == 0:
        raise InputError("the input has no tokens")
    if length >= allowed.min:
        return dict(inputs)
    if pad_token_id is None:
        raise InputError(
            f"the input has {length} tokens, but the artifact takes at least {allowed.min}, and "
            "padding would change this model's answer. In `dims`, start `tokens` at 1"
        )
    widths, fill = [(0, 0), (0, allowed.min - length)], {"input_ids": pad_token_id}
    return {
        name: numpy.pad(values, widths, constant_values=fill.get(name, 0))
        for name, values in inputs.items()
    }


def too_many_tokens(length: int, most: int) -> InputError:
    return InputError(
        f"the input has {length} tokens, but the artifact takes at most {most}. Shorten it, pass "
        "truncation=True to the pipeline, or raise `tokens` in the model's `dims`"
    )
