"""The loaders of the back ends, and how to write one.

A loader is a module with `load(manifest, folder, threads)`. For the manifest's `backend`, the
runtime imports the top-level module `torch_artifacts_<backend>`, which another workspace may
supply, or else the module `<backend>` here. Most loaders subclass `BaseProgram`:

    class MyProgram(BaseProgram):
        def __init__(self, manifest, folder):
            code, state = (folder / file.name for file in manifest.files)
            super().__init__(manifest.signature, safetensors.torch.load(state.read_bytes()))
            self.functions = my_runtime.open(code)

        def run(self, method, state, inputs):  # Returns the outputs, and then the new state.
            return list(self.functions[method.name](*state, *inputs))

    def load(manifest, folder, threads):  # `threads` is None for the back end's own default.
        return MyProgram(manifest, folder)

The runtime checks the files, the hardware and each call's inputs, and on a GPU it selects the
device and the default stream. A loader must not need its files once `load` returns, and should
raise InputError for a bad input value, such as an index out of range. If state lives inside a
module, as in torch_package.py, its sessions subclass `state.ModuleSession` instead.
"""

import functools
import importlib
from importlib.util import find_spec
from pathlib import Path

import torch

from torch_artifacts.backends import libtorch  # noqa: F401 - makes torch's threads safe to fork
from torch_artifacts.backends.interface import Program, Session
from torch_artifacts.backends.on_gpu import OnGpu
from torch_artifacts.backends.state import BaseProgram
from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import Manifest

__all__ = ["BaseProgram", "Program", "Session", "load"]


def load(manifest: Manifest, folder: Path, threads: int | None, device: torch.device) -> Program:
    """Returns the program that the manifest's back end loads, or raises LoadError."""
    builtin, external = f"{__name__}.{manifest.backend}", f"torch_artifacts_{manifest.backend}"
    try:
        loader = importlib.import_module(external if find_spec(external) else builtin)
    except ImportError as error:
        raise LoadError(
            f"The runtime of back end '{manifest.backend}' is not installed ({error}). "
            "Depend on the artifact through py_artifact_library, or install that extra of the "
            "torch-artifacts wheel."
        ) from error
    try:
        load_program = functools.partial(loader.load, manifest, folder, threads)
        program: Program = OnGpu(load_program, device) if device.type == "cuda" else load_program()
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"Cannot load {folder / manifest.files[0].name}: {error}") from error
    return program
