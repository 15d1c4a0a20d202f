"""Runs AOTInductor packages.

This uses `torch._C._aoti`, which is private. The public loader starts the C++ compiler to probe the
CPU, and gives each method its own copy of the weights.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import torch

from torch_artifacts import cpus, preflight
from torch_artifacts.backends import LoadRequest
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.backends.torch_state import TorchProgram
from torch_artifacts.errors import LoadError
from torch_artifacts.signature import MethodSignature
from torch_artifacts.tensor_file import TensorFile

_Runner: Any = torch._C._aoti.AOTIModelContainerRunnerCpu
_LOADING = threading.Lock()


class _Program(TorchProgram):
    needs_recovery = True

    def __init__(self, request: LoadRequest) -> None:
        super().__init__(request.manifest.signature, initial_state={})
        self._threads, details = request.threads, request.details
        with zipfile.ZipFile(request.path("code")) as package, _temporary_folder() as scratch:
            if details["state"]:
                self.initial_state = TensorFile.parse(package.read(details["state"]["name"])).arrays
            libraries = [_extract(package, each["entries"], scratch) for each in details["models"]]
            # The last library lists every constant.
            self._weights_owner = _Runner(libraries[-1], 1)
            blob = package.extract(details["weights"]["name"], scratch)
            self._weights_owner.update_constant_buffer_from_blob(blob)
            constants = self._weights_owner.extract_constants_map(False)
            if request.mmap and _can_map(constants, details["weights"]):
                archive = numpy.memmap(request.path("code"), mode="r")
                self._weights_owner = archive[details["weights"]["offset"] :]
                constants = _moved_to(self._weights_owner.ctypes.data, constants)
            self._models = {
                model["method"]: _borrowing_runner(library, constants)
                for model, library in zip(details["models"], libraries, strict=True)
            }

    def run(
        self, method: MethodSignature, state: list[torch.Tensor], inputs: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        model = self._models[method.name]
        try:
            with thread_count(self._threads):
                outputs: list[torch.Tensor] = model.run(state + inputs)
                return outputs
        except RuntimeError as error:
            raise input_error(method.name, error) or error from None


def load(request: LoadRequest) -> _Program:
    preflight.check_version(request.manifest, "torch", torch.__version__)
    return _Program(request)


def _can_map(constants: Mapping[str, torch.Tensor], blob: Mapping[str, Any]) -> bool:
    """Whether the weights are plain tensors, and aligned in the file, as from format 2 on."""
    return blob["offset"] % 64 == 0 and not any(each.is_mkldnn for each in constants.values())


def _moved_to(blob: int, constants: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Returns the constants as views of the blob at that address. Their memory is a copy of it."""
    storages = {name: each.untyped_storage() for name, each in constants.items() if each.numel()}
    start = min((each.data_ptr() for each in storages.values()), default=0)
    moved = dict(constants)
    for name, old in storages.items():
        tensor, address = constants[name], blob + old.data_ptr() - start
        new: Any = torch._C._construct_storage_from_data_pointer(address, old.device, old.nbytes())
        moved[name] = tensor.new_empty(0).set_(
            new, tensor.storage_offset(), tensor.shape, tensor.stride()
        )
    return moved


def _borrowing_runner(library: str, constants: Mapping[str, torch.Tensor]) -> Any:
    """Returns the runner of one method's library. All methods share the constants."""
    runner = _Runner(library, cpus.available())  # That many calls can run at once.
    _release_gil_in_calls(library)
    borrowed = {name: constants[name] for name in runner.get_constant_names_to_original_fqns()}
    runner.update_constant_buffer(borrowed, False, True, user_managed=True)
    return runner


def _release_gil_in_calls(library: str) -> None:
    """Sets the hooks that the library calls around a run, since torch's binding keeps the GIL."""
    symbols = ctypes.CDLL(library)
    if hasattr(symbols, "torch_artifacts_run_hooks"):  # An artifact of format 1 has none.
        hooks = ctypes.pythonapi.PyEval_SaveThread, ctypes.pythonapi.PyEval_RestoreThread
        addresses: Any = [ctypes.cast(hook, ctypes.c_void_p) for hook in hooks]
        (ctypes.c_void_p * 2).in_dll(symbols, "torch_artifacts_run_hooks")[:] = addresses


def _extract(package: zipfile.ZipFile, entries: Sequence[Mapping[str, Any]], folder: str) -> str:
    """Extracts a library with its companion files, and returns its path.

    All are named after a hash of their contents, since libtorch finds them by the library's stem.
    """
    contents = {Path(each["name"]).suffix: package.read(each["name"]) for each in entries}
    stem = f"{folder}/{hashlib.sha256(b''.join(contents.values())).hexdigest()}"
    for suffix, content in contents.items():
        Path(stem + suffix).write_bytes(content)
    return f"{stem}.so"


@contextlib.contextmanager
def _temporary_folder() -> Iterator[str]:
    """Yields a folder for libraries, which need their files only while they are being loaded.

    Libraries are never unloaded. Every folder is therefore reached through the same path, so that
    dlopen reuses the code when an artifact is loaded again.
    """
    try:
        with _LOADING, tempfile.TemporaryDirectory(prefix="torch_artifacts_") as folder:
            descriptor = os.open(folder, os.O_RDONLY)
            os.dup2(descriptor, _reserved_descriptor(), inheritable=False)
            os.close(descriptor)
            yield f"/proc/self/fd/{_reserved_descriptor()}"
    except (OSError, RuntimeError) as error:
        raise LoadError(
            f"Cannot unpack and start the artifact: {error}\n"
            "TMPDIR must name a writable folder that allows execution and has room for it."
        ) from error


@functools.cache
def _reserved_descriptor() -> int:
    return os.open("/proc", os.O_RDONLY)
