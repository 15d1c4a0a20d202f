"""Writes the data with which Triton warms a model up, and the request that `.serve` suggests."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy

from torch_artifacts import tensors
from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.tasks.description import Description
from torch_artifacts.triton.interface import Interface, Port
from torch_exporter.errors import ExportError
from torch_exporter.model.eager import Eager
from torch_exporter.packaging.triton import config
from torch_exporter.references import samples
from torch_exporter.references.input_generator import InputGenerator

_REQUEST = "request.json"
_SEED = 3000
_HALF_TYPES = ("BF16", "FP16")


def for_tensors(
    folder: Path,
    signature: Signature,
    interface: Interface,
    generator: InputGenerator,
    eager: Eager,
) -> list[dict[str, Any]]:
    """Returns the config's `model_warmup`: a call of each method, at the typical sizes."""
    calls = list(_usable_calls(signature, interface, generator, eager))
    requests = (_request(interface, *call, has_state=bool(signature.state)) for call in calls)
    if request := next(filter(None, requests), None):
        (folder / _REQUEST).write_text(json.dumps(request))
    warmups = []
    for number, (method, inputs) in enumerate(calls):
        entries: list[dict[str, Any]] = []
        for name, array in inputs.items():
            # Triton repeats one item to make a batch.
            item, batch = (array[0], len(array)) if interface.is_batched else (array, 1)
            file = folder / f"{number}.{len(entries)}"
            entries.append(_warmup_input(name, interface.inputs[name], item.shape, file))
            file.write_bytes(item.tobytes())
        warmups.append({"name": method.name, "batch_size": batch, "inputs": entries})
    return warmups


def _warmup_input(name: str, port: Port, dims: tuple[int, ...], file: Path) -> dict[str, Any]:
    data = {"data_type": config.data_type(port), "dims": dims, "input_data_file": file.name}
    return {"key": name, "value": data}


def _request(
    interface: Interface, method: MethodSignature, inputs: dict[str, Array], has_state: bool
) -> dict[str, Any] | None:
    """Returns a request in JSON, unless it needs a half type, or a number that is not finite."""
    names = interface.output_names[method.name]
    outputs = [{"name": x} for x in names if interface.outputs[x].data_type not in _HALF_TYPES]
    given = []
    for name, array in inputs.items():
        data_type, item = interface.inputs[name].data_type, array[: interface.is_batched or None]
        if data_type in _HALF_TYPES or not numpy.isfinite(item).all() or not outputs:
            return None
        data = item.ravel().tolist()
        given.append({"name": name, "datatype": data_type, "shape": item.shape, "data": data})
    sequence = {"sequence_id": 1, "sequence_start": True, "sequence_end": True}
    return {"inputs": given, "outputs": outputs} | ({"parameters": sequence} if has_state else {})


def _usable_calls(
    signature: Signature, interface: Interface, generator: InputGenerator, eager: Eager
) -> Iterator[tuple[MethodSignature, dict[str, Array]]]:
    """Yields the example calls that work on the initial state, and with no request parameter."""
    for call in samples.typical_calls(generator, signature, _SEED).calls:
        method, inputs = signature.methods[call.method], list((call.inputs or {}).values())
        eager.reset()
        with contextlib.suppress(ExportError, InputError):
            eager(method, inputs)
            names = interface.input_names[method.name]
            is_implied = interface.method_for(None, names) is method
            if is_implied and inputs and all(each.numel() for each in inputs):
                given = map(interface.to_triton, method.inputs, map(tensors.to_array, inputs))
                yield method, dict(zip(names, given, strict=True))


def for_pipeline(folder: Path, description: Description) -> list[dict[str, Any]]:
    """Returns the config's `model_warmup`, which is a short text if the model takes text."""
    if description.modality != "text":
        return []
    texts = {"text": "Hello"}
    if config.streams(description):
        request = {"text_input": "Hello", "parameters": {"stream": True, "max_new_tokens": 16}}
        (folder / _REQUEST).write_text(json.dumps(request))
        return []  # A warm-up request has no parameters, and so would generate a whole answer.
    if description.task == "question-answering":
        texts = {"question": "Who?", "context": "Ada"}
    (folder / _REQUEST).write_text(json.dumps(texts))
    entries = []
    for name, text in texts.items():
        (folder / name).write_bytes(len(text).to_bytes(4, "little") + text.encode())
        entries.append(_warmup_input(name, config.TEXT, (1,), folder / name))
    return [{"name": "text", "batch_size": 1, "inputs": entries}]
