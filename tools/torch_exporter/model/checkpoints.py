"""Loads checkpoints strictly. No later check could catch a fault here: eager would share it."""

import json
import pickle
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import safetensors.torch
import torch

from torch_artifacts.signature import dtype_name
from torch_exporter.errors import ExportError, while_doing

_CONTAINER_KEYS = ("state_dict", "model", "model_state_dict")
# What DataParallel, DistributedDataParallel and torch.compile put in front of each key.
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")
_MOST_KEYS_SHOWN = 12


def load_into(model: torch.nn.Module, files: Sequence[Path]) -> None:
    wanted = model.state_dict(keep_vars=True)
    saved = _unwrapped(_read_all(files), wanted)
    # Older transformers saved buffers that are now computed. Equal values lose nothing.
    for key, buffer in model.named_buffers(remove_duplicate=False):
        if key in saved and key not in wanted and torch.equal(saved[key], buffer):
            del saved[key]
    shared = [key for key in saved if isinstance(wanted.get(key), torch.Tensor)]
    problems = {
        "has another shape": [
            f"{key}: {list(saved[key].shape)}, model {list(wanted[key].shape)}"
            for key in shared
            if saved[key].shape != wanted[key].shape
        ],
        "has a dtype that would lose values (convert it, or change the model's dtype)": [
            f"{key}: {dtype_name(saved[key].dtype)}, model {dtype_name(wanted[key].dtype)}"
            for key in shared
            if not _widens(saved[key].dtype, wanted[key].dtype)
        ],
    }
    if not any(problems.values()):
        # The model's own hooks may rename keys, so it decides what is missing.
        with while_doing("loading `weights`"):
            result = model.load_state_dict(saved, strict=False)
        # safetensors files hold a tied weight under one of its names only.
        loaded = {id(wanted[key]) for key in shared}
        problems = {
            "lacks": [key for key in result.missing_keys if id(wanted.get(key)) not in loaded],
            "has keys that the model lacks": result.unexpected_keys,
            "has different values for weights that the model ties": _conflicts(saved, wanted),
        }
    if any(problems.values()):
        lines = [_listing(title, keys) for title, keys in problems.items() if keys]
        raise ExportError("\n".join(["`weights` does not fit the model.", *lines]))


def _read_all(files: Sequence[Path]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path in files:
        with path.open("rb") as stream:
            if stream.read(24).startswith(b"version https://git-lfs"):
                raise ExportError(f"{path.name} is a Git LFS pointer. Run `git lfs pull`.")
        with while_doing(f"reading {path.name} in `weights`"):
            if path.suffix == ".json":
                _check_shards(path, files)
                continue
            shard = _read(path)
        if repeated := tensors.keys() & shard.keys():
            raise ExportError(_listing(f"repeats keys in {path.name}", sorted(repeated)))
        tensors |= shard
    return tensors


def _check_shards(index: Path, files: Sequence[Path]) -> None:
    shards = set(json.loads(index.read_bytes())["weight_map"].values())
    if absent := shards - {path.name for path in files}:
        raise ExportError(f"Add the shards of {index.name} to `weights`: {sorted(absent)}")


def _read(path: Path) -> Mapping[str, torch.Tensor]:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ExportError(
            f"{path.name} is not a plain checkpoint: it is damaged, or loading it would run code. "
            "Save model.state_dict() with torch.save, or in a file named *.safetensors."
        ) from None
    if isinstance(content, Mapping):
        inner = [content[key] for key in _CONTAINER_KEYS if isinstance(content.get(key), Mapping)]
        tensors = inner[0] if len(inner) == 1 else content
        if all(isinstance(value, torch.Tensor) for value in tensors.values()):
            return dict(tensors)
    raise ExportError(
        f"{path.name} must hold a state dict, alone or under just one of {list(_CONTAINER_KEYS)}."
    )


def _unwrapped(saved: dict[str, torch.Tensor], wanted: Iterable[str]) -> dict[str, torch.Tensor]:
    candidate = saved
    while candidate and candidate.keys().isdisjoint(wanted):
        common = [p for p in _WRAPPER_PREFIXES if all(key.startswith(p) for key in candidate)]
        if not common:
            return saved
        candidate = {key.removeprefix(common[0]): value for key, value in candidate.items()}
    return candidate


def _widens(saved: torch.dtype, wanted: torch.dtype) -> bool:
    both_float = saved.is_floating_point and wanted.is_floating_point
    return saved == wanted or (both_float and saved.itemsize < wanted.itemsize)


def _conflicts(saved: Mapping[str, torch.Tensor], wanted: Mapping[str, object]) -> list[str]:
    first_names: dict[int, str] = {}
    pairs = [(first_names.setdefault(id(wanted[key]), key), key) for key in saved if key in wanted]
    return [f"{a} and {b}" for a, b in pairs if a != b and not torch.equal(saved[a], saved[b])]


def _listing(title: str, keys: Sequence[str]) -> str:
    more = len(keys) - _MOST_KEYS_SHOWN
    shown = [*keys[:_MOST_KEYS_SHOWN], *([f"and {more} more"] if more > 0 else [])]
    return "\n  ".join([f"The checkpoint {title}:", *shown])
