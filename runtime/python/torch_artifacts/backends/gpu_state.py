"""The state of back ends whose compiled code takes it as arguments, in torch's GPU memory."""

from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch

from torch_artifacts.arguments import in_layout
from torch_artifacts.backends import Session, tf32
from torch_artifacts.backends.libtorch import copies, input_error
from torch_artifacts.errors import InputError
from torch_artifacts.manifest import Manifest

# Takes state and inputs. Gives the outputs, and then the new state unless it updated the old.
# A method in the manifest's `flags_bad_index` also gives whether an index was out of range.
Function = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class Program:
    def __init__(self, manifest: Manifest, folder: Path, functions: Mapping[str, Function]) -> None:
        self.signature, self.functions = manifest.signature, functions
        self.flags_bad_index = manifest.details.get("flags_bad_index", ())
        self.uses_tf32 = manifest.details.get("tf32", False)
        stored = safetensors.torch.load_file(folder / manifest.files[1].name)
        self.initial_state = {
            spec.name: in_layout(spec, stored[spec.name].to(manifest.target.device, copy=True))
            for spec in self.signature.state
        }

    def new_session(self) -> Session:
        return _Session(self)


class _Session:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._specs = {spec.name: spec for spec in program.signature.state}
        self.reset()

    def reset(self) -> None:
        self.restore(self._program.initial_state)

    def snapshot(self) -> dict[str, torch.Tensor]:
        return copies(self._state)

    def restore(self, snapshot: Mapping[str, torch.Tensor]) -> None:
        self._state = copies(snapshot)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        signature = self._program.signature.methods[method]
        state = [self._state[name] for name in signature.state]
        try:
            with tf32.allowed(self._program.uses_tf32):
                results = self._program.functions[method](state + inputs)
        except (RuntimeError, torch.jit.Error) as error:
            raise input_error(method, error) or error from None
        if method in self._program.flags_bad_index and results.pop():
            raise InputError(f"{method}: an index is out of range")
        for name, value in zip(signature.state, results[len(signature.outputs) :], strict=False):
            self._state[name] = in_layout(self._specs[name], value)
        return list(map(in_layout, signature.outputs, results))
