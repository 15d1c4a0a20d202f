"""Importing this lets `torch.jit.load` open a torchscript_module.

Such a file holds its artifacts' bytes, and reaches them through the operators below, which the
C++ runtime defines too. A handle is a tensor that keeps a loaded artifact alive.
"""

import tempfile
from pathlib import Path
from typing import Any

import torch

from torch_artifacts.artifact import load
from torch_artifacts.errors import InputError, LoadError

# This prefix marks an InputError, since TorchScript keeps an exception's text but not its type.
INPUT_ERROR = "An artifact within the module refuses its input: "

_LIBRARY = torch.library.Library("torch_artifacts", "DEF")


def handle_for(artifact: Any) -> torch.Tensor:
    """Returns a tensor that keeps the artifact alive, which TorchScript can store and pass on."""
    handle = torch.empty(0)
    vars(handle)["artifact"] = artifact
    return handle


def artifact_of(handle: torch.Tensor) -> Any:
    if "artifact" not in vars(handle):
        raise LoadError("This tensor is not an artifact's handle. Load the file again.")
    return vars(handle)["artifact"]


def _open(names: list[str], files: list[torch.Tensor]) -> torch.Tensor:
    """Loads an artifact from its files' bytes, the manifest first, and returns a handle."""
    with tempfile.TemporaryDirectory(prefix="torch_artifacts_") as folder:
        paths = [Path(folder, name) for name in names]
        for path, content in zip(paths, files, strict=True):
            if not path.resolve().is_relative_to(Path(folder).resolve()):
                raise LoadError(f"The module holds a file, {path}, that is outside its artifact.")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.cpu().numpy().data)
        return handle_for(load(paths[0]))


def _call(handle: torch.Tensor, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    """Calls a method, and returns its outputs on the device of the inputs."""
    artifact = artifact_of(handle)
    try:
        outputs = artifact.method(method).call_flat([each.to(artifact.device) for each in inputs])
    except InputError as error:
        raise InputError(f"{INPUT_ERROR}{error}") from None
    return [each.to(inputs[0].device if inputs else "cpu") for each in outputs]


for _schema, _function in {
    "open(str[] names, Tensor[] files) -> Tensor": _open,
    "call(Tensor(a!) handle, str method, Tensor[] inputs) -> Tensor[]": _call,
    "reset(Tensor(a!) handle) -> ()": lambda handle: artifact_of(handle).reset(),
}.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _function, "CompositeImplicitAutograd")
