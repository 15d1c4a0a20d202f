"""Runs torch.package archives, flattened or with the model's own classes.

State lives in the module, so each instance has a copy of the module that shares the weights.
"""

import contextlib
import copy
import io
import itertools
import linecache
import weakref
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.package

from torch_artifacts import containers, preflight
from torch_artifacts.backends import LoadRequest, Session
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.backends.torch_state import ModuleSession
from torch_artifacts.tensors import flatten_result, in_layout


class _Program:
    uses_torch = True

    def __init__(self, request: LoadRequest) -> None:
        manifest, path = request.manifest, request.path("code")
        self.signature, self.threads = manifest.signature, request.threads
        self._needs_recovery = manifest.details["needs_recovery"]
        self.is_preserved = manifest.details["preserve_structure"]
        importer = torch.package.PackageImporter(str(path))
        weakref.finalize(self, _forget_source, importer.id())
        self._initial: torch.nn.Module = importer.load_pickle("model", "model.pkl")
        # Inputs are put into copies of these, so that the model receives its own container classes.
        self.examples = importer.load_pickle("model", "example_inputs.pkl")
        # A method may import a module later, when the archive's file may have changed.
        importer.zip_reader = _sources_in_memory(path)
        tensors = dict(
            itertools.chain(self._initial.named_parameters(), self._initial.named_buffers())
        )
        names = (spec.name for spec in self.signature.state)
        self.state_paths = dict(zip(names, manifest.details["state"], strict=True))
        state = {id(tensors[path]) for path in self.state_paths.values()}
        modules = self._initial.modules()
        self.has_attention = any(isinstance(each, torch.nn.MultiheadAttention) for each in modules)
        self._shared = {id(each): each for each in tensors.values() if id(each) not in state}

    def new_session(self) -> Session:
        session = _Session(self)
        return recoverable(session, self.signature) if self._needs_recovery else session

    def new_module(self) -> torch.nn.Module:
        if not self.signature.state:
            return self._initial
        return copy.deepcopy(self._initial, memo=dict(self._shared))


class _Session(ModuleSession):
    def __init__(self, program: _Program) -> None:
        self._program, self.signature = program, program.signature
        self.paths, self.artifacts = program.state_paths, {}
        self.reset()

    def set_tensors(self, tensors: Mapping[str, torch.Tensor]) -> None:
        # A new module also resets plain attributes. Copying into it keeps tied buffers tied.
        self.module = self._program.new_module()
        for path, value in tensors.items():
            self.attribute(path).detach().copy_(value)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        try:
            return self._run(method, inputs)
        except (IndexError, RuntimeError) as error:
            if translated := input_error(method, error):
                raise translated from error  # Its traceback shows the line of the model.
            raise

    def _run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        program = self._program
        # Call `forward` through the module, so that its hooks run.
        function = self.module if method == "forward" else getattr(self.module, method)
        # nn.Transformer's fused path zeroes padding, unlike the references and the other back ends.
        # Any active torch function mode disables that path, and a default device is such a mode.
        unfused = torch.device("cpu") if program.has_attention else contextlib.nullcontext()
        with torch.no_grad(), unfused, thread_count(program.threads):
            if not program.is_preserved:
                result = function(*inputs)
                return list(result) if isinstance(result, tuple) else [result]
            # The model's own code may change an input, keep it as state, or return a weight.
            signature, example = program.signature.methods[method], program.examples[method]
            if program.signature.state or signature.updates:
                inputs = [each.clone() for each in inputs]
            args, kwargs = containers.with_inputs(example, signature.parameters, inputs)
            outputs = flatten_result(signature, function(*args, **kwargs), inputs)
            return [
                in_layout(spec, each.clone())
                for spec, each in zip(signature.outputs, outputs, strict=True)
            ]


def load(request: LoadRequest) -> _Program:
    preflight.check_version(request.manifest, "torch", torch.__version__, allow_newer=True)
    return _Program(request)


def _sources_in_memory(path: Path) -> Any:
    """Returns a reader over a copy of the archive that leaves out the tensors."""
    content = io.BytesIO()
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(content, "w") as sources:
        for name in archive.namelist():
            if not name.endswith(".storage"):
                sources.writestr(name, archive.read(name))
    content.seek(0)
    return torch._C.PyTorchFileReader(content)


def _forget_source(importer_id: str) -> None:
    """Drops the importer's linecache entries, which would keep its modules and open file alive."""
    for name in list(linecache.cache):
        if name.startswith(f"{importer_id}."):
            linecache.cache.pop(name, None)
