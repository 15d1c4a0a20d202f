"""Runs the TorchScript of a torchscript_module, and through it the artifacts that it holds."""

import functools
import io
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_artifacts import preflight
from torch_artifacts.arguments import flatten_result
from torch_artifacts.backends import Session
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest
from torch_artifacts.torchscript import INPUT_ERROR, artifact_of


class _Program:
    def __init__(self, manifest: Manifest, read: Callable[[], Any], threads: int | None) -> None:
        self.manifest, self.threads, self._read = manifest, threads, read
        self._unused = [read()]
        if not manifest.signature.state:
            del self._read  # No second module is needed, so free the file's bytes.

    def new_session(self) -> Session:
        """Returns a session with its own module if there is state, which lives in the module."""
        if not self.manifest.signature.state:
            return ScriptSession(self.manifest, self._unused[0], self.threads)
        try:
            module = self._unused.pop()
        except IndexError:
            module = self._read()
        session = ScriptSession(self.manifest, module, self.threads)
        return recoverable(session, self.manifest.signature)


class ScriptSession:
    """Runs a loaded module. Its state is its own buffers and the state of its artifacts."""

    def __init__(self, manifest: Manifest, module: Any, threads: int | None) -> None:
        self._manifest, self._threads, self._module = manifest, threads, module
        self._initial = self._copy_buffers()
        handles = manifest.details["handles"]
        self._artifacts = [artifact_of(self._attribute(path).handle) for path in handles]

    def _attribute(self, path: str) -> Any:
        return operator.attrgetter(path)(self._module) if path else self._module

    def _copy_buffers(self) -> dict[str, torch.Tensor]:
        return {path: self._attribute(path).clone() for path in self._manifest.details["buffers"]}

    def _set_buffers(self, buffers: dict[str, torch.Tensor]) -> None:
        with torch.inference_mode(False):
            for path, value in buffers.items():
                owner, _, name = path.rpartition(".")
                setattr(self._attribute(owner), name, value.clone())

    def reset(self) -> None:
        self._set_buffers(self._initial)
        for artifact in self._artifacts:
            artifact.reset()

    def snapshot(self) -> Any:
        return self._copy_buffers(), [each._session.snapshot() for each in self._artifacts]

    def restore(self, snapshot: Any) -> None:
        buffers, artifact_states = snapshot
        self._set_buffers(buffers)
        for artifact, each in zip(self._artifacts, artifact_states, strict=True):
            artifact._session.restore(each)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        signature, next_input = self._manifest.signature.methods[method], iter(inputs).__next__
        names = self._manifest.details["methods"][method]["parameters"]
        kwargs = {
            entry["name"]: parameter.tree.build(next_input)
            for entry, parameter in zip(names, signature.parameters, strict=True)
        }
        try:
            with (
                thread_count(self._threads),
                torch.inference_mode(False),
                torch.no_grad(),
                # TorchScript's optimizer would compile kernels of its own.
                torch.jit.optimized_execution(False),
            ):
                result = self._module._c._get_method(method)(**kwargs)
        except RuntimeError as error:
            if INPUT_ERROR not in str(error):
                raise input_error(method, error) or error from None
            raise InputError(str(error).rpartition(INPUT_ERROR)[2].splitlines()[0]) from None
        outputs = flatten_result(signature, result)
        return [each.clone(memory_format=torch.contiguous_format) for each in outputs]


def load(manifest: Manifest, folder: Path, threads: int | None) -> _Program:
    preflight.check_version(manifest, "torch", torch.__version__, allow_newer=True)
    # Keep the bytes, since the file may have changed when a new instance is made.
    content = (folder / manifest.files[0].name).read_bytes()
    return _Program(manifest, functools.partial(_read, content), threads)


def _read(content: bytes) -> Any:
    with torch.inference_mode(False):
        return torch.jit.load(io.BytesIO(content))
