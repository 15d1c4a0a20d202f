"""Streams tensors to a safetensors file. The library would need them all in memory at once."""

import json
import struct
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch

from torch_exporter.errors import ExportError

_ALIGNMENT = 8


def write(
    path: Path, examples: Mapping[str, torch.Tensor], make: Callable[[str], torch.Tensor]
) -> None:
    """Writes `make(name)` for each name. `examples` give the dtypes and shapes in advance."""
    # The widest dtypes come first, so that each tensor is aligned.
    names = sorted(examples, key=lambda name: (-examples[name].itemsize, name))
    entries, offset = {}, 0
    for name in names:
        example = examples[name]
        entries[name] = {
            "dtype": _dtype_code(example.dtype),
            "shape": list(example.shape),
            "data_offsets": [offset, offset := offset + example.nbytes],
        }
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as stream:
        stream.write(struct.pack("<Q", len(header)) + header)
        for name in names:
            tensor = make(name)
            if (tensor.dtype, tensor.shape) != (examples[name].dtype, examples[name].shape):
                raise ExportError("the code was compiled for other weights. Compile it again.")
            flat = tensor.contiguous().as_strided([tensor.numel()], [1])
            stream.write(flat.view(torch.uint8).numpy().data)
            del tensor, flat


def _dtype_code(dtype: torch.dtype) -> str:
    empty = safetensors.torch.save({"": torch.empty(0, dtype=dtype)})
    return str(safetensors.deserialize(empty)[0][1]["dtype"])
