"""Writes the `.pt2`: the compiled libraries, the weights that they load, and the initial state."""

import json
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.manifest import sha256_of
from torch_artifacts.signature import Signature, dtype_name
from torch_exporter.backends import CpuVariant, Linked
from torch_exporter.backends.aoti.packing import Packing
from torch_exporter.backends.link_helpers import call_text, initial_state
from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import WeightSpec
from torch_exporter.errors import ExportError
from torch_exporter.lowering.precision import require_fit

# The files that compiling leaves for linking.
LIBRARY = "method{}.so"
DETAILS = "details.json"  # Describes each method, and the constants of the blob in order.
CONSTANTS = "constants.bin"  # The constants that Inductor created, concatenated.

BLOB_PADDING = 64  # Bytes at the end, since an empty blob cannot be mapped.
_ALIGNMENT = 64
_PADDING_FIELD = b"FB"  # The id under which torch pads the headers of its own archives.
_ROOT = "model"
# The stock loader unpacks this folder for each model, and takes a blob in it as the weights.
_WEIGHTS = "data/constants/weights.blob"
_STATE = "data/state.safetensors"
_HEADERS = {
    "archive_format": b"pt2",
    "archive_version": b"0",
    "byteorder": b"little",
    ".data/version": b"6\n",
}
# No AOTI_CPU_ISA: the stock loader warns unless that is the best one that the host has.
_METADATA = {"AOTI_DEVICE_KEY": "cpu", "AOTI_PLATFORM": "linux", "AOTI_MACHINE": "x86_64"}


def link(
    code: Path,
    signature: Signature,
    weights: Weights,
    outputs: Sequence[Path],
    variants: Mapping[str, CpuVariant] | None = None,
) -> Linked:
    compiled = json.loads((code / DETAILS).read_bytes())
    require_fit(weights, compiled["matmul_weights"])
    names = _model_names(list(signature.methods))
    details: dict[str, Any] = {"frozen": compiled["frozen"], "state": None}
    details["operators"] = compiled["operators"]
    with zipfile.ZipFile(outputs[0], "w") as package:
        for name, content in _HEADERS.items():
            _add(package, name, [content])
        details["models"] = _add_libraries(package, "aotinductor", code, names)
        for cpu, variant in (variants or {}).items():
            # A level is left out if Inductor has made other constants for it.
            if _constants_of(variant.code) == _constants_of(code):
                models = _add_libraries(package, f"cpu_levels/{cpu}", variant.code, names)
                details.setdefault("cpu_levels", {})[cpu] = {"models": models}
        details["weights"] = _add(package, _WEIGHTS, _blob(code, compiled["constants"], weights))
        if signature.state:
            details["state"] = _add(package, _STATE, [initial_state(signature, weights)])
    calls = {name: _stock_call(signature, name, model) for name, model in names.items()}
    return Linked("aoti", {"torch": str(torch.__version__)}, calls, details)


def _add_libraries(
    package: zipfile.ZipFile, folder: str, code: Path, names: Mapping[str, str]
) -> list[dict[str, Any]]:
    """Stores each method's library in the archive, and returns its details for the manifest."""
    models = []
    for index, model in enumerate(json.loads((code / DETAILS).read_bytes())["models"]):
        stem = f"data/{folder}/{names[model['method']]}/model.wrapper"
        entries = [_add(package, f"{stem}.so", [(code / LIBRARY.format(index)).read_bytes()])]
        if model["extern"]:
            entries.append(_add(package, f"{stem}.json", [model["extern"].encode()]))
        _add(package, f"{stem}_metadata.json", [json.dumps(_METADATA).encode()])
        models.append({"method": model["method"], "entries": entries})
    return models


def _constants_of(code: Path) -> tuple[Any, str]:
    return json.loads((code / DETAILS).read_bytes())["constants"], sha256_of(code / CONSTANTS)


def aligned(size: int) -> int:
    """Returns how many bytes a constant of that size takes in the blob."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _model_names(methods: Sequence[str]) -> dict[str, str]:
    """Returns each method's name in the archive. The stock loader opens "model" by default."""
    default = methods[0] if len(methods) == 1 else "forward"
    if "model" in methods and default != "model" and default in methods:
        raise ExportError("A .pt2 stores `forward` as 'model'. Rename the method `model`.")
    return {name: "model" if name == default else name for name in methods}


def _blob(
    code: Path, constants: Iterable[Mapping[str, Any]], weights: Weights
) -> Iterator[bytes | memoryview]:
    with (code / CONSTANTS).open("rb") as created:
        for constant in constants:
            size = constant["size"]
            data = _weight_bytes(constant, weights) if "weight" in constant else created.read(size)
            # The loader does not check, and would read past the end.
            assert len(data) == size, f"a constant of {len(data)} bytes was compiled as {size}"
            yield data
            yield bytes(aligned(size) - size)
    yield bytes(BLOB_PADDING)


def _weight_bytes(constant: Mapping[str, Any], weights: Weights) -> memoryview:
    name = constant["weight"]
    value, stored = weights[name], WeightSpec(**constant["spec"]).empty()
    if [dtype_name(value.dtype), list(value.shape)] != constant["given_as"]:
        raise ExportError(f"The code was compiled for another '{name}'. Compile it again.")
    stored.copy_(Packing(**constant["packing"])(value) if constant["packing"] else value)
    return stored.as_strided([stored.numel()], [1]).view(torch.uint8).numpy().data


def _add(
    package: zipfile.ZipFile, name: str, parts: Iterable[bytes | memoryview]
) -> dict[str, Any]:
    """Stores an entry uncompressed and returns its offset, so that loaders need no zip code."""
    entry = zipfile.ZipInfo(f"{_ROOT}/{name}")
    if name == _WEIGHTS:
        _align(entry, package.start_dir)
    with package.open(entry, "w", force_zip64=name in (_WEIGHTS, _STATE)) as stream:
        assert package.fp
        offset = package.fp.tell()
        for part in parts:
            stream.write(part)
    return {"name": entry.filename, "offset": offset, "size": entry.file_size}


def _align(entry: zipfile.ZipInfo, position: int) -> None:
    """Pads the entry's header, which is to start there, so that its data can be mapped."""
    entry.CRC = entry.compress_size = 0
    padding = -(position + len(entry.FileHeader(zip64=True)) + 4) % _ALIGNMENT
    entry.extra = _PADDING_FIELD + padding.to_bytes(2, "little") + bytes(padding)


def _stock_call(signature: Signature, name: str, model: str) -> str:
    method = signature.methods[name]
    arguments, results = call_text(method)
    loader = "torch._inductor.aoti_load_package(path)"
    if model != "model":
        loader = f"torch._inductor.package.load_package(path, {model!r})"
    note = f"  # It updates `state`, which starts as the archive's {_ROOT}/{_STATE}."
    return f"{results} = {loader}({arguments}){note if method.state else ''}"
