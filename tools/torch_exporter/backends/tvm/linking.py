"""Prepares the weights as the compiled kernels read them. It imports no compiler."""

import importlib.metadata
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_artifacts.signature import MethodSignature, Signature
from torch_exporter.backends import Linked
from torch_exporter.backends.tvm import recipe
from torch_exporter.backends.tvm.layout import DETAILS, LIBRARY, RECIPE, stored_as
from torch_exporter.capture.files import Weights


def link(code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]) -> Linked:
    library, weights_file = outputs
    shutil.copyfile(code / LIBRARY, library)
    steps, details = (json.loads((code / name).read_bytes()) for name in (RECIPE, DETAILS))
    used = {name for method in details["methods"].values() for name in method["weights"]}
    tensors = {}
    for name in used:
        prepared = recipe.follow(steps, int(name), weights)
        tensors[name] = prepared.flatten().view(stored_as(prepared.dtype)).clone()
    for spec in signature.state:
        state = weights[spec.name]
        in_memory_order = state.movedim(1, -1) if spec.layout == "channels_last" else state
        tensors[f"state.{spec.name}"] = in_memory_order.clone(memory_format=torch.contiguous_format)
    safetensors.torch.save_file(tensors, weights_file)
    return Linked(
        backend="tvm",
        versions={
            name: importlib.metadata.version(f"apache-{name}") for name in ("tvm", "tvm-ffi")
        },
        stock_loader={
            name: _stock_call(method, details["methods"][name], weights_file.name)
            for name, method in signature.methods.items()
        },
        details=details,
    )


def _stock_call(method: MethodSignature, details: Mapping[str, Any], weights_file: str) -> str:
    state = [f"tensors[{f'state.{piece}'!r}]" for piece in method.state]
    weights = f"*(tensors[name] for name in details['methods'][{method.name!r}]['weights'])"
    arguments = ", ".join([*state, *(spec.name for spec in method.inputs), weights])
    return (
        f"[{', '.join([spec.name for spec in method.outputs] + state)}] = "
        "tvm.relax.VirtualMachine(tvm.runtime.load_module(path), device)"
        f"[{details['function']!r}]({arguments})"
        f"  # All lie on `device`, such as tvm.cpu(). `tensors` is {weights_file}. "
        "A channels_last tensor has its channel axis last."
    )
