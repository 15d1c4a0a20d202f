"""The bytes that `save_state` returns. docs/reference/formats.md describes them."""

from typing import Any

import numpy

from torch_artifacts import tensor_file
from torch_artifacts.backends.interface import State
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest, digest

FORMAT_VERSION = "1"


def serialize(manifest: Manifest, state: State) -> bytes:
    specs = manifest.signature.state
    header = tensor_file.header(
        {spec.name: (spec.dtype, spec.shape_at({})) for spec in specs},
        {"format_version": FORMAT_VERSION, "weights": digest(manifest.weights)},
    )
    return b"".join([header, *(numpy.ascontiguousarray(state[spec.name]).data for spec in specs)])


def parse(manifest: Manifest, saved: Any) -> State:
    """Returns views into the bytes. Raises InputError unless they are state of this model."""
    try:
        # Recovery may keep these views for later, so their buffer must not be able to change.
        content = saved if type(saved) is bytes else memoryview(saved).tobytes()
        file = tensor_file.TensorFile.parse(content)
        version, weights = file.metadata["format_version"], file.metadata["weights"]
    except (KeyError, TypeError, ValueError):
        raise InputError(
            "load_state: these are not the bytes that save_state returned, or they were cut short"
        ) from None
    if version != FORMAT_VERSION:
        raise InputError(f"load_state: it has format version {version}. Upgrade the runtime.")
    wanted = {x.name: f"{x.dtype} {x.shape_at({})}" for x in manifest.signature.state}
    given = {name: f"{file.dtypes[name]} {list(x.shape)}" for name, x in file.arrays.items()}
    for name in wanted | given:
        if wanted.get(name) != given.get(name):
            raise InputError(
                f"load_state: it was saved by another model: '{name}' is "
                f"{given.get(name, 'absent')} there, but {wanted.get(name, 'absent')} here"
            )
    if weights != digest(manifest.weights):
        raise InputError(
            "load_state: it was saved by a model with other weights. Reset this instance, and "
            "repeat the calls that led to that state."
        )
    return file.arrays
