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
from pathlib import Path
from typing import Any

import torch
import torch.package

from torch_artifacts import containers, preflight
from torch_artifacts.arguments import flatten_result, in_layout
from torch_artifacts.backends import Session
from torch_artifacts.backends.libtorch import input_error, thread_count
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.backends.state import ModuleSession, State
from torch_artifacts.manifest import Manifest


class _Program:
    def __init__(self, manifest: Manifest, folder: Path, threads: int | None) -> None:
        self.signature = manifest.signature
        self.threads = threads
        self.is_preserved = manifest.details["preserve_structure"]
        importer = torch.package.PackageImporter(str(folder / manifest.files[0].name))
        weakref.finalize(self, _forget_source, importer.id())
        self._initial: torch.nn.Module = importer.load_pickle("model", "model.pkl")
        # Inputs are put into copies of these, so that the model receives its own container classes.
        self.examples = importer.load_pickle("model", "example_inputs.pkl")
        # A method may import a module later, when the archive's file may have changed.
        importer.zip_reader = _sources_in_memory(folder / manifest.files[0].name)
        tensors = dict(
            itertools.chain(self._initial.named_parameters(), self._initial.named_buffers())
        )
        self.state_names = manifest.details["state"]
        state = {id(tensors[name]) for name in self.state_names}
        modules = self._initial.modules()
        self.has_attention = any(isinstance(each, torch.nn.MultiheadAttention) for each in modules)
        self._shared = {id(each): each for each in tensors.values() if id(each) not in state}

    def new_session(self) -> Session:
        # A flattened model assigns its new state last, when nothing can fail any more.
        return recoverable(_Session(self), self.signature) if self.is_preserved else _Session(self)

    def new_module(self) -> torch.nn.Module:
        if not self.signature.state:
            return self._initial
        return copy.deepcopy(self._initial, memo=dict(self._shared))


class _Session(ModuleSession):
    def __init__(self, program: _Program) -> None:
        self._program, self.paths = program, program.state_names
        self.reset()

    def set_tensors(self, tensors: State) -> None:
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
            # The model's own code may keep an input as state, or return a weight.
            leaves = iter([each.clone() for each in inputs] if program.signature.state else inputs)
            args, kwargs = containers.map_tensors(program.examples[method], lambda _: next(leaves))
            signature = program.signature.methods[method]
            outputs = flatten_result(signature, function(*args, **kwargs))
            return [
                in_layout(spec, each.clone())
                for spec, each in zip(signature.outputs, outputs, strict=True)
            ]


def load(manifest: Manifest, folder: Path, threads: int | None) -> _Program:
    preflight.check_version(manifest, "torch", torch.__version__, allow_newer=True)
    return _Program(manifest, folder, threads)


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
