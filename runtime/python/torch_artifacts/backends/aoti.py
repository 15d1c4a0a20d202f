"""Runs AOTInductor packages.

This uses `torch._C._aoti`, which is private. The public loader starts the C++ compiler to probe the
CPU, and gives each method its own copy of the weights.
"""

import contextlib
import ctypes
import functools
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from torch_artifacts import preflight
from torch_artifacts.errors import LoadError
from torch_artifacts.manifest import Manifest


class _Program:
    def __init__(self, manifest: Manifest, folder: Path, threads: int | None) -> None:
        self.signature = manifest.signature
        self.threads = threads
        details = manifest.details
        with zipfile.ZipFile(folder / manifest.files[0].name) as package, _scratch() as scratch:
            state = details["state"]
            self.initial_state = (
                safetensors.torch.load(package.read(state["name"])) if state else {}
            )
            self.runners = _start_runners(package, details, scratch)

    def new_session(self) -> "_Session":
        return _Session(self)


class _Session:
    def __init__(self, program: _Program) -> None:
        self._program = program
        self.reset()

    def reset(self) -> None:
        self._state = {name: value.clone() for name, value in self._program.initial_state.items()}

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        program = self._program
        state = [self._state[name] for name in program.signature.methods[method].state]
        with _thread_count(program.threads) if program.threads else contextlib.nullcontext():
            outputs: list[torch.Tensor] = program.runners[method].run(state + inputs)
        return outputs


def load(manifest: Manifest, folder: Path, threads: int | None) -> _Program:
    preflight.check_version(manifest, "torch", torch.__version__)
    return _Program(manifest, folder, threads)


def _start_runners(
    package: zipfile.ZipFile, details: Mapping[str, Any], scratch: str
) -> dict[str, Any]:
    runner_class: Any = torch._C._aoti.AOTIModelContainerRunnerCpu
    runners = {}
    constants = None
    # The last model lists every constant. It loads them, and the others borrow them.
    for model in reversed(details["models"]):
        library, *_ = [package.extract(entry["name"], scratch) for entry in model["entries"]]
        runner = runners[model["method"]] = runner_class(library, 1)
        if constants is None:
            if details["weights"]["size"]:
                blob = package.extract(details["weights"]["name"], scratch)
                runner.update_constant_buffer_from_blob(blob)
            constants = runner.extract_constants_map(False)
        else:
            names = runner.get_constant_names_to_original_fqns()
            borrowed = {name: constants[original] for name, original in names.items()}
            runner.update_constant_buffer(borrowed, False, True, True)
    return runners


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    """Libraries load only from files. Once loaded, they no longer need them."""
    try:
        with tempfile.TemporaryDirectory(prefix="torch_artifacts_") as folder:
            yield folder
    except (OSError, RuntimeError) as error:
        raise LoadError(
            f"Cannot unpack and start the artifact: {error}\n"
            "TMPDIR must name a writable folder that allows execution and has room for it."
        ) from error


@contextlib.contextmanager
def _thread_count(threads: int) -> Iterator[None]:
    """Affects this thread alone. torch.set_num_threads would also drop oneDNN's cached kernels."""
    library = _libtorch()
    before = torch.get_num_threads()
    library.omp_set_num_threads(threads)
    mkl_before = library.MKL_Set_Num_Threads_Local(threads)
    try:
        yield
    finally:
        library.omp_set_num_threads(before)
        library.MKL_Set_Num_Threads_Local(mkl_before)


@functools.cache
def _libtorch() -> ctypes.CDLL:
    return ctypes.CDLL("libtorch_cpu.so")
