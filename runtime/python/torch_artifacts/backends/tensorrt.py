"""Runs TensorRT engines, alone or within TorchScript, through torch_tensorrt's C++ runtime.

It loads only the libraries. Importing `torch_tensorrt` would bring in the compiler.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any

import torch

from torch_artifacts import preflight
from torch_artifacts.backends import LoadRequest, libtorch_gpu
from torch_artifacts.errors import LoadError

# Maps an edition's name in manifests to its package of libraries and its torch_tensorrt wheel.
_EDITIONS = {
    "tensorrt_rtx": ("tensorrt_rtx_libs", "torch-tensorrt-rtx"),
    "tensorrt": ("tensorrt_libs", "torch-tensorrt"),
}
_LIBRARIES = ("libtensorrt_rtx.so.*", "libnvinfer.so.*", "libnvinfer_plugin.so.*")


def load(request: LoadRequest) -> libtorch_gpu.Program:
    manifest = request.manifest
    (edition,) = _EDITIONS.keys() & manifest.versions.keys()
    preflight.check_version(manifest, "torch_tensorrt", load_runtime(edition))
    path, methods = request.path("code"), manifest.details["methods"]
    if manifest.details["format"] == "torchscript":
        module = torch.jit.load(path, map_location=f"cuda:{torch.cuda.current_device()}")
        functions = {name: scripted(getattr(module, x["module"])) for name, x in methods.items()}
    else:
        ((name, method),) = methods.items()
        fields = list(method["engines"][0]["fields"])
        fields[manifest.details["plan_field"]] = path.read_bytes()
        engine = torch.classes.tensorrt.Engine(fields)
        functions = {name: lambda inputs: torch.ops.tensorrt.execute_engine(inputs, engine)}
    return libtorch_gpu.Program(request, functions)


def scripted(method: Any) -> libtorch_gpu.Function:
    """Returns a function that calls a TorchScript method on a list of tensors."""

    def call(arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        # TorchScript's optimizer would compile kernels of its own.
        with torch.jit.optimized_execution(False):
            return list(method(arguments))

    return call


@functools.cache
def load_runtime(edition: str) -> str:
    """Loads the libraries of TensorRT and torch_tensorrt, and returns the latter's version."""
    libraries, distribution = _EDITIONS[edition]
    try:
        version = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise LoadError(
            f"The artifact needs {distribution}, which is not installed. Depend on it through "
            "py_artifact_library. One process cannot hold both TensorRT for RTX and classic."
        ) from None
    for pattern in _LIBRARIES:
        for library in _folder_of(libraries).glob(pattern):
            ctypes.CDLL(str(library))
    torch.ops.load_library(_folder_of("torch_tensorrt") / "lib/libtorchtrt.so")
    return version


def _folder_of(package: str) -> Path:
    spec = importlib.util.find_spec(package)
    if not spec or not spec.submodule_search_locations:
        raise LoadError(f"The artifact needs the package {package}, which is not installed.")
    return Path(spec.submodule_search_locations[0])
