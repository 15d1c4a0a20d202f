"""Reads checkpoints: safetensors, torch.save files and shards. Tensors are memory-mapped."""

import argparse
import json
import pickle
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch

from torch_exporter.errors import ExportError, listing, while_doing

_CONTAINER_KEYS = ("state_dict", "model", "model_state_dict")
_MAKE_SCALAR = numpy.float64().__reduce__()[0]
# Training scripts often save their flags and best score beside the weights. These run no code.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    numpy.dtype,
    *(type(numpy.dtype(name)) for name in ("float32", "float64", "int64")),
    _MAKE_SCALAR,
    (_MAKE_SCALAR, "numpy.core.multiarray.scalar"),  # Its name in NumPy 1.
]


def read(files: Sequence[Path]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the merged state dict, and torch.save's metadata, such as each module's version."""
    tensors: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for path in files:
        reject_lfs_pointer(path)
        with while_doing(f"reading {path.name} in `weights`"):
            if path.suffix == ".json":
                _check_shards(path, files)
                continue
            is_pickle = path.suffix != ".safetensors"
            shard = _read_pickle(path) if is_pickle else safetensors.torch.load_file(path)
        if repeated := tensors.keys() & shard.keys():
            raise ExportError(listing(f"{path.name} repeats keys of another file", repeated))
        tensors |= shard
        metadata |= getattr(shard, "_metadata", {})
    return tensors, metadata


def reject_lfs_pointer(path: Path) -> None:
    with path.open("rb") as stream:
        if b"version https://git-lfs" in stream.read(32):
            raise ExportError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")


def _check_shards(index: Path, files: Sequence[Path]) -> None:
    content = json.loads(index.read_bytes())
    if "weight_map" not in content:
        raise ExportError(f"{index.name} is not a shard index. Move it from `weights` to `data`.")
    if absent := set(content["weight_map"].values()) - {path.name for path in files}:
        raise ExportError(f"Add the shards of {index.name} to `weights`: {sorted(absent)}")


def _read_pickle(path: Path) -> Mapping[str, Any]:
    try:
        with torch.serialization.safe_globals(_SAFE_GLOBALS):
            # Files from before torch 1.6 are not zip archives, and cannot be memory-mapped.
            content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise ExportError(
            f"{path.name} is not a plain checkpoint: it is damaged, or loading it would run code. "
            "Save model.state_dict() with torch.save, or in a file named *.safetensors."
        ) from None
    if isinstance(content, Mapping):
        inner = [content[key] for key in _CONTAINER_KEYS if isinstance(content.get(key), Mapping)]
        tensors = inner[0] if len(inner) == 1 else content
        others = [key for key, value in tensors.items() if not isinstance(value, torch.Tensor)]
        if all(str(key).endswith("_extra_state") for key in others):
            return tensors
    raise ExportError(
        f"{path.name} must hold a state dict, alone or under just one of {list(_CONTAINER_KEYS)}."
    )
