"""Loads checkpoints strictly. No later test could catch wrong weights, as eager has them too."""

import collections
import contextlib
import dataclasses
import fnmatch
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.signature import dtype_name
from torch_exporter.errors import ExportError, listing, while_doing
from torch_exporter.model import checkpoint_files, checkpoint_keys
from torch_exporter.model.spec import ModelSpec

_KEY_ADVICE = "`rename_keys` maps keys to the model's, and `ignore_keys` names unused ones."


@dataclasses.dataclass(frozen=True)
class Loaded:
    tensors: Sequence[torch.Tensor] = ()  # The model's, which now hold the checkpoint's values.
    left_out: Sequence[str] = ()  # Keys that keep the factory's values, as `ignore_keys` allows.


def load_into(model: torch.nn.Module, files: Sequence[Path], spec: ModelSpec) -> Loaded:
    """Loads the files into the model, or raises an ExportError that lists every mismatch."""
    saved = _state_dict_for(model, files, spec)
    for pattern in spec.ignore_keys:
        if not fnmatch.filter([*saved, *model.state_dict()], pattern):
            raise ExportError(f"`ignore_keys`: '{pattern}' matches no key.")

    def not_ignored(keys: Iterable[str]) -> list[str]:
        return [k for k in keys if not any(fnmatch.fnmatchcase(k, x) for x in spec.ignore_keys)]

    with while_doing("loading `weights`"), _recording_loads(model) as (given, bad_shapes):
        result = model.load_state_dict(saved, strict=False)
    wanted = model.state_dict(keep_vars=True)
    given = {key: tensor for key, tensor in given.items() if key in wanted}
    # safetensors files hold a tied weight under one of its names only.
    found = {id(wanted[key]) for key in given}
    missing = [key for key in result.missing_keys if id(wanted.get(key)) not in found]
    problems = {
        "has another shape": [
            f"{key}: {bad_shapes[key]}, model {list(wanted[key].shape)}"
            for key in not_ignored(bad_shapes)
        ],
        **_dtype_problems(given, wanted, spec.allow_narrowing),
        "lacks": [key for key in not_ignored(missing) if key not in bad_shapes],
        "has keys that the model lacks": not_ignored(result.unexpected_keys),
        "has different values for weights that the model ties": _tie_conflicts(given, wanted),
    }
    if any(problems.values()):
        lines = [listing(f"The checkpoint {what}", keys) for what, keys in problems.items() if keys]
        advice = [_KEY_ADVICE] if not_ignored([*missing, *result.unexpected_keys]) else []
        raise ExportError("\n".join(["`weights` does not fit the model.", *lines, *advice]))
    return Loaded([each for key, each in wanted.items() if key not in missing], missing)


def _state_dict_for(
    model: torch.nn.Module, files: Sequence[Path], spec: ModelSpec
) -> dict[str, Any]:
    """Returns the checkpoint's state dict, with the model's names as its keys."""
    wanted = model.state_dict()
    tensors, metadata = checkpoint_files.read(files)
    names = checkpoint_keys.model_names(tensors, wanted, spec.rename_keys)
    saved = collections.OrderedDict((names[key], tensor) for key, tensor in tensors.items())
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    vars(saved)["_metadata"] = checkpoint_keys.by_module(metadata, modules, spec.rename_keys)
    # Older transformers saved buffers that are now computed. An equal copy is safe to drop.
    for key, buffer in model.named_buffers(remove_duplicate=False):
        if key in saved and key not in wanted and torch.equal(saved[key], buffer):
            del saved[key]
    return saved


@contextlib.contextmanager
def _recording_loads(
    model: torch.nn.Module,
) -> Iterator[tuple[dict[str, torch.Tensor], dict[str, list[int]]]]:
    """Yields the tensors that get loaded after the model's hooks, and the shapes that mismatch."""
    given: dict[str, torch.Tensor] = {}
    bad_shapes: dict[str, list[int]] = {}

    def record(module: torch.nn.Module, saved: dict[str, Any], prefix: str, *_: object) -> None:
        for name, own in (module._parameters | module._buffers).items():
            key, is_saved = prefix + name, name not in module._non_persistent_buffers_set
            if own is not None and is_saved and isinstance(saved.get(key), torch.Tensor):
                if saved[key].shape == own.shape:
                    given[key] = saved[key]
                else:
                    bad_shapes[key] = list(saved.pop(key).shape)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            # TorchScript modules do not support the public method.
            hooks.enter_context(module._register_load_state_dict_pre_hook(record, True))
        yield given, bad_shapes


def _dtype_problems(
    saved: Mapping[str, torch.Tensor], wanted: Mapping[str, torch.Tensor], may_narrow: bool
) -> dict[str, list[str]]:
    never, narrowed, overflowing = [], [], []
    for key, tensor in saved.items():
        have, want = tensor.dtype, wanted[key].dtype
        line = f"{key}: {dtype_name(have)}, model {dtype_name(want)}"
        if have == want:
            continue
        if not (have.is_floating_point and want.is_floating_point):
            never.append(line)
        elif have.itemsize < want.itemsize:
            continue
        elif not may_narrow:
            narrowed.append(line)
        elif not tensor.to(want).isfinite().equal(tensor.isfinite()):
            overflowing.append(line)
    return {
        "has another dtype, and integers are never cast (change the model's)": never,
        "would be rounded (set `allow_narrowing`, or change the model's dtype)": narrowed,
        "has values too large for the model's dtype": overflowing,
    }


def _tie_conflicts(saved: Mapping[str, torch.Tensor], wanted: Mapping[str, object]) -> list[str]:
    """Returns the pairs of keys that are tied in the model but differ in the checkpoint."""
    first_names: dict[int, str] = {}
    pairs = [(first_names.setdefault(id(wanted[key]), key), key) for key in saved]
    return [f"{a} and {b}" for a, b in pairs if a != b and not torch.equal(saved[a], saved[b])]
