"""Runs AOTInductor packages.

This uses `torch._C._aoti`, which is private. The public loader starts the C++ compiler to probe the
CPU, and gives each method its own copy of the weights.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_artifacts import preflight
from torch_artifacts.backends import Session
from torch_artifacts.backends.libtorch import copies, input_error, thread_count
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import Manifest

_Runner: Any = torch._C._aoti.AOTIModelContainerRunnerCpu
_LOADING = threading.Lock()


class _Model:
    """One method's library, over constants that it borrows."""

    def __init__(
        self, library: str, constants: Mapping[str, torch.Tensor], packing: Mapping[str, Any]
    ) -> None:
        self._plain = _borrowing_runner(library, constants)
        self._packed = None
        if not packing["filters"]:
            return
        # oneDNN's layout for a filter suits just one CPU, thread count and input size.
        self._packed_for = torch.get_num_threads(), list(map(tuple, packing["shapes"]))
        pack = torch.ops.mkldnn._reorder_convolution_weight
        filters = {name: pack(constants[name], **how) for name, how in packing["filters"].items()}
        self._packed = _borrowing_runner(library, {**constants, **filters})
        nothing = torch.zeros(1, dtype=torch.float32, device="cpu").to_mkldnn()
        # Not at exit, when another thread may still be in a call.
        weakref.finalize(self, _release, filters.values(), nothing).atexit = False

    def run(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        runner = self._plain
        if self._packed and self._packed_for == (
            torch.get_num_threads(),
            [each.shape for each in arguments],
        ):
            runner = self._packed
        outputs: list[torch.Tensor] = runner.run(arguments)
        return outputs


class _Program:
    def __init__(self, manifest: Manifest, folder: Path, threads: int | None) -> None:
        self.signature = manifest.signature
        self.threads = threads
        self.initial_state = {}
        details = manifest.details
        with zipfile.ZipFile(folder / manifest.files[0].name) as package, _scratch() as scratch:
            if details["state"]:
                self.initial_state = safetensors.torch.load(package.read(details["state"]["name"]))
            libraries = [_extract(package, each["entries"], scratch) for each in details["models"]]
            # The last library lists every constant.
            self._weights_owner = _Runner(libraries[-1], 1)
            blob = package.extract(details["weights"]["name"], scratch)
            self._weights_owner.update_constant_buffer_from_blob(blob)
            constants = self._weights_owner.extract_constants_map(False)
            with thread_count(threads):
                self.models = {
                    model["method"]: _Model(library, constants, model["packing"])
                    for model, library in zip(details["models"], libraries, strict=True)
                }

    def new_session(self) -> Session:
        return recoverable(_Session(self), self.signature)


class _Session:
    def __init__(self, program: _Program) -> None:
        self._program = program
        self.reset()

    def reset(self) -> None:
        self.restore(self._program.initial_state)

    def snapshot(self) -> dict[str, torch.Tensor]:
        return copies(self._state)

    def restore(self, snapshot: Mapping[str, torch.Tensor]) -> None:
        self._state = copies(snapshot)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        program = self._program
        if self._state:
            inputs = [
                self._state[name] for name in program.signature.methods[method].state
            ] + inputs
        try:
            if not program.threads:
                return program.models[method].run(inputs)
            with thread_count(program.threads):
                return program.models[method].run(inputs)
        except RuntimeError as error:
            raise input_error(method, error) or error from None


def load(manifest: Manifest, folder: Path, threads: int | None) -> _Program:
    preflight.check_version(manifest, "torch", torch.__version__)
    return _Program(manifest, folder, threads)


def _borrowing_runner(library: str, constants: Mapping[str, torch.Tensor]) -> Any:
    runner = _Runner(library, 1)
    borrowed = {name: constants[name] for name in runner.get_constant_names_to_original_fqns()}
    runner.update_constant_buffer(borrowed, False, True, user_managed=True)
    return runner


def _release(filters: Iterable[torch.Tensor], nothing: torch.Tensor) -> None:
    """Compiled code never lets go of a tensor that it has borrowed."""
    for tensor in filters:
        tensor.data = nothing


def _extract(package: zipfile.ZipFile, entries: Sequence[Mapping[str, Any]], folder: str) -> str:
    """libtorch finds the other entries by the library's stem, so that stands for them all."""
    contents = {Path(each["name"]).suffix: package.read(each["name"]) for each in entries}
    stem = f"{folder}/{hashlib.sha256(b''.join(contents.values())).hexdigest()}"
    for suffix, content in contents.items():
        Path(stem + suffix).write_bytes(content)
    return f"{stem}.so"


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    """Libraries load only from files. Once loaded, they no longer need them.

    They are never unloaded. So each new folder gets the same path, and dlopen reuses its code.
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
