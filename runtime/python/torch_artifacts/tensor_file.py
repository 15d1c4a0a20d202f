"""Reads and writes safetensors without copying the data, which the safetensors library does."""

import dataclasses
import json
import math
import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy

from torch_artifacts import limits
from torch_artifacts.arrays import DTYPES, Array
from torch_artifacts.signature import DTYPE_NAMES

ALIGNMENT = 64  # The data starts on a cache line.
_CODES = ("BOOL", "U8", "I8", "I16", "I32", "I64", "BF16", "F16", "F32", "F64")
_NAMES = dict(zip(_CODES, DTYPE_NAMES, strict=True))
_LENGTH_BYTES = 8  # The file starts with the length of its header.


@dataclasses.dataclass(frozen=True)
class TensorFile:
    arrays: dict[str, Array]
    dtypes: dict[str, str]
    metadata: dict[str, str]

    @classmethod
    def read(cls, path: Path, *, mapped: bool = False) -> Self:
        """Reads the file into memory that forked children share, or maps the file itself."""
        with path.open("rb", buffering=0) as file:
            if mapped:
                return cls.parse(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            size = path.stat().st_size
            memory = numpy.empty(size + ALIGNMENT, numpy.uint8)
            data_start = _LENGTH_BYTES + int.from_bytes(file.read(_LENGTH_BYTES), "little")
            content = memory[-(memory.ctypes.data + data_start) % ALIGNMENT :][:size]
        with path.open("rb") as file:
            if file.readinto(content.data) != size:
                raise ValueError(f"{path} was cut short while it was being read")
        return cls.parse(content)

    @classmethod
    def parse(cls, content: Any) -> Self:
        """Returns views into a bytes-like object. Raises ValueError if it is malformed."""
        data = numpy.frombuffer(content, numpy.uint8)
        try:
            end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
            if end > min(len(data), limits.MANIFEST_BYTES):
                raise ValueError("its header is too long")
            entries = limits.parse_json(data[_LENGTH_BYTES:end].tobytes())
            metadata = dict(entries.pop("__metadata__", {}))
            dtypes = {name: _NAMES[entry["dtype"]] for name, entry in entries.items()}
            arrays = {name: _view(data[end:], entries[name], dtypes[name]) for name in entries}
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError("the safetensors data is truncated or damaged") from error
        return cls(arrays, dtypes, metadata)


def _view(data: Array, entry: Mapping[str, Any], dtype: str) -> Array:
    start, end = entry["data_offsets"]
    if not 0 <= start <= end <= len(data) or min(entry["shape"], default=0) < 0:
        raise ValueError("a tensor lies outside the file")
    return data[start:end].view(DTYPES[dtype]).reshape(entry["shape"])


def header(
    tensors: Mapping[str, tuple[str, Sequence[int]]], metadata: Mapping[str, str] | None = None
) -> bytes:
    """Returns what precedes the data, given each tensor's dtype and shape in the data's order."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        start, offset = offset, offset + math.prod(shape) * DTYPES[dtype].itemsize
        code = _CODES[DTYPE_NAMES.index(dtype)]
        entries[name] = {"dtype": code, "shape": list(shape), "data_offsets": [start, offset]}
    text = json.dumps(entries).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % ALIGNMENT)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text
