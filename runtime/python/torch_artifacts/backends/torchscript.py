"""Runs the TorchScript of a torchscript_module, and through it the artifacts that it holds."""

import io
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts import preflight
from torch_artifacts.backends import LoadRequest, Session
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.backends.torch_state import ModuleSession
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest
from torch_artifacts.tensors import flatten_result
from torch_artifacts.torchscript import INPUT_ERROR, artifact_of


class _Program:
    uses_torch = True

    def __init__(self, manifest: Manifest, content: bytes, threads: int | None) -> None:
        self.manifest, self.threads = manifest, threads
        self._unused = [_read(content)]
        # Each instance with state loads a module, and the file may have changed by then.
        self._content = content if manifest.signature.state else b""

    def new_session(self) -> Session:
        """Returns a session with its own module if there is state, which lives in the module."""
        if not self.manifest.signature.state:
            return ScriptSession(self.manifest, self._unused[0], self.threads)
        try:
            module = self._unused.pop()
        except IndexError:
            module = _read(self._content)
        session = ScriptSession(self.manifest, module, self.threads)
        return recoverable(session, self.manifest.signature)


class ScriptSession(ModuleSession):
    """Runs a loaded module. Its state is its own buffers and the state of its artifacts."""

    def __init__(self, manifest: Manifest, module: Any, threads: int | None) -> None:
        self._manifest, self._threads = manifest, threads
        self.module, self.signature = module, manifest.signature
        self.paths = {path: path for path in manifest.details["buffers"]}
        self._initial = {path: self.attribute(path).detach().clone() for path in self.paths}
        self.artifacts = {
            f"{path.rpartition('.')[0]}.": artifact_of(self.attribute(path).handle)
            for path in manifest.details["handles"]
        }

    def set_tensors(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for path, initial in self._initial.items():
            owner, _, name = path.rpartition(".")
            setattr(self.attribute(owner), name, tensors[path] if tensors else initial.clone())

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
                result = self.module._c._get_method(method)(**kwargs)
        except RuntimeError as error:
            if INPUT_ERROR not in str(error):
                raise input_error(method, error) or error from None
            raise InputError(str(error).rpartition(INPUT_ERROR)[2].splitlines()[0]) from None
        outputs = flatten_result(signature, result)
        return [each.clone(memory_format=torch.contiguous_format) for each in outputs]


def load(request: LoadRequest) -> _Program:
    preflight.check_version(request.manifest, "torch", torch.__version__, allow_newer=True)
    return _Program(request.manifest, request.path("code").read_bytes(), request.threads)


def _read(content: bytes) -> Any:
    with torch.inference_mode(False):
        return torch.jit.load(io.BytesIO(content))
