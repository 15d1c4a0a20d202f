"""Keeps each instance's state in torch tensors.

Most back ends take the state as arguments, and subclass TorchProgram. Those whose state is inside
a module subclass ModuleSession.
"""

import abc
import operator
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts import arrays, tensors
from torch_artifacts.backends.interface import State
from torch_artifacts.backends.state import BaseProgram
from torch_artifacts.signature import Signature, TensorSpec


def copy_to_tensor(spec: TensorSpec, array: arrays.Array, device: str = "cpu") -> torch.Tensor:
    """Returns a copy in the spec's layout, which may be updated in place in any grad mode."""
    with torch.inference_mode(False):
        copy = tensors.from_array(spec, arrays.copy(spec, array)).to(device)
        return tensors.in_layout(spec, copy)


def copy_to_array(tensor: torch.Tensor) -> arrays.Array:
    return tensors.to_array(tensor.detach().to("cpu", copy=True))


class TorchProgram(BaseProgram):
    uses_torch = True
    device = "cpu"  # Where the state is kept. "cuda" is the current GPU.

    def copy_in(self, spec: TensorSpec, array: arrays.Array) -> Any:
        return copy_to_tensor(spec, array, self.device)

    def copy_out(self, spec: TensorSpec, value: Any) -> arrays.Array:
        return copy_to_array(value)


class ModuleSession(abc.ABC):
    """A session whose state is some of a module's tensors, and the state of its `artifacts`."""

    module: Any
    signature: Signature
    paths: Mapping[str, str]  # Where each piece of the module's own state is, by its name.
    artifacts: Mapping[str, Any]  # By the prefix that the names of their state have here.

    @abc.abstractmethod
    def set_tensors(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """Puts the module in its initial state, except for these tensors, which it may keep."""

    def attribute(self, path: str) -> Any:
        return operator.attrgetter(path)(self.module) if path else self.module

    def reset(self) -> None:
        with torch.inference_mode(False):
            self.set_tensors({})
        for artifact in self.artifacts.values():
            artifact.reset()

    def snapshot(self) -> State:
        state = {name: copy_to_array(self.attribute(path)) for name, path in self.paths.items()}
        for prefix, artifact in self.artifacts.items():
            state |= {prefix + name: each for name, each in artifact._session.snapshot().items()}
        return state

    def restore(self, snapshot: State) -> None:
        own = [spec for spec in self.signature.state if spec.name in self.paths]
        with torch.inference_mode(False):
            self.set_tensors({self.paths[x.name]: copy_to_tensor(x, snapshot[x.name]) for x in own})
        for prefix, artifact in self.artifacts.items():
            names = (spec.name for spec in artifact.manifest.signature.state)
            artifact._session.restore({name: snapshot[prefix + name] for name in names})
