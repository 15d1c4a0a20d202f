"""The loaders of the back ends, and how to write one.

A loader is a module with `load(request)`. For the manifest's `backend`, the runtime imports the
top-level module `torch_artifacts_<backend>`, which another workspace may supply, or else the module
`<backend>` here. Most loaders subclass `BaseProgram`, or `torch_state.TorchProgram` to use torch:

    class MyProgram(TorchProgram):
        def __init__(self, request):
            state = TensorFile.read(request.path("state")).arrays
            super().__init__(request.manifest.signature, state)
            self.functions = my_runtime.open(request.path("code"), request.threads)

        def run(self, method, state, inputs):  # Returns the outputs, and then the new state.
            return list(self.functions[method.name](*state, *inputs))

    load = MyProgram

The runtime checks the files, the hardware and each call's inputs, and on a GPU it selects the
device and the default stream. A loader must not need its files once `load` returns, unless
`request.mmap` allows it. It should raise InputError for a bad input value, such as an index out of
range. If state lives inside a module, its sessions subclass `torch_state.ModuleSession` instead.
"""

import functools
import importlib
from importlib.util import find_spec

from torch_artifacts.backends.interface import LoadRequest, Program, Session
from torch_artifacts.backends.state import BaseProgram
from torch_artifacts.errors import LoadError
from torch_artifacts.optional_torch import HAS_TORCH

if HAS_TORCH:
    from torch_artifacts.backends import libtorch  # noqa: F401 - makes torch's threads safe to fork
    from torch_artifacts.backends.on_gpu import OnGpu

__all__ = ["BaseProgram", "LoadRequest", "Program", "Session", "load"]


def load(request: LoadRequest, device: str) -> Program:
    """Returns the program that the manifest's back end loads, or raises LoadError."""
    backend = request.manifest.backend
    builtin, external = f"{__name__}.{backend}", f"torch_artifacts_{backend}"
    try:
        loader = importlib.import_module(external if find_spec(external) else builtin)
    except ImportError as error:
        raise LoadError(
            f"The runtime of back end '{backend}' is not installed ({error}). "
            "Depend on the artifact through py_artifact_library, or install that extra of the "
            "torch-artifacts wheel."
        ) from error
    try:
        load_program = functools.partial(loader.load, request)
        program: Program = load_program() if device == "cpu" else OnGpu(load_program, device)
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"Cannot load {request.path('code')}: {error}") from error
    return program
