"""The interface of a back end's runtime: a module here, named as in manifests, with `load`.

A back end from another workspace names that module `torch_artifacts_<name>`.
A back end for GPUs uses torch's current one, and its default stream.
"""

import functools
import importlib.util
from pathlib import Path
from typing import Any, Protocol

import torch

from torch_artifacts.backends import libtorch  # noqa: F401 - makes torch's threads safe to fork
from torch_artifacts.backends.on_gpu import OnGpu
from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import Manifest


class Session(Protocol):
    """One copy of the state. If there is any, its calls come one at a time."""

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Takes checked inputs in their compiled layout. The caller owns the outputs.

        A call that fails leaves the state as it was.
        """

    def reset(self) -> None: ...

    def snapshot(self) -> Any:
        """Returns the state, in a form that later calls do not change."""

    def restore(self, snapshot: Any) -> None: ...


class Program(Protocol):
    """Code and weights."""

    def new_session(self) -> Session: ...


def load(manifest: Manifest, folder: Path, threads: int | None, device: torch.device) -> Program:
    ours, theirs = f"{__name__}.{manifest.backend}", f"torch_artifacts_{manifest.backend}"
    try:
        backend = importlib.import_module(theirs if importlib.util.find_spec(theirs) else ours)
    except ImportError as error:
        raise LoadError(
            f"The runtime of back end '{manifest.backend}' is not installed ({error}). "
            "Depend on the artifact through py_artifact_library, or install that extra of the "
            "torch-artifacts wheel."
        ) from error
    try:
        load_program = functools.partial(backend.load, manifest, folder, threads)
        program: Program = OnGpu(load_program, device) if device.type == "cuda" else load_program()
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"Cannot load {folder / manifest.files[0].name}: {error}") from error
    return program
