"""Keeps each instance's state, and implements reset, snapshots and restore for every back end.

Most back ends take the state as arguments, and subclass BaseProgram. Those whose state lives inside
a module subclass ModuleSession.
"""

import abc
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.backends.interface import Session
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.signature import MethodSignature, Signature

State = Mapping[str, Any]  # By name in the signature. Values are torch tensors or a back end's own.


class BaseProgram(abc.ABC):
    """Implements instances, reset, snapshots and recovery from failed calls on top of `run`."""

    updates_in_place = False  # Whether `run` writes to the state tensors that it is given.

    def __init__(self, signature: Signature, initial_state: State) -> None:
        self.signature, self.initial_state = signature, initial_state
        self.state_specs = {spec.name: spec for spec in signature.state}

    @abc.abstractmethod
    def run(
        self, method: MethodSignature, state: list[Any], inputs: list[torch.Tensor]
    ) -> list[Any]:
        """Returns the outputs, followed by the new state unless that was updated in place.

        The state is in the order of `method.state`, and the inputs are checked and in their
        compiled layout. The caller may write to the outputs, so they must not share memory with
        inputs, weights or state. Calls on different instances may come from several threads.
        """

    def copy_state(self, state: State) -> dict[str, Any]:
        """Returns a copy that calls do not change, for a reset, a snapshot or a restore."""
        return {name: tensor.clone() for name, tensor in state.items()}

    def new_session(self) -> Session:
        session = _Session(self)
        return recoverable(session, self.signature) if self.updates_in_place else session


class _Session:
    def __init__(self, program: BaseProgram) -> None:
        self._program, self._methods = program, program.signature.methods
        self.reset()

    def reset(self) -> None:
        self.restore(self._program.initial_state)

    def snapshot(self) -> State:
        return self._program.copy_state(self._state)

    def restore(self, snapshot: State) -> None:
        self._state: dict[str, Any] = self._program.copy_state(snapshot)

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        program, signature = self._program, self._methods[method]
        if not signature.state:
            return program.run(signature, [], inputs)
        results = program.run(signature, [self._state[name] for name in signature.state], inputs)
        if program.updates_in_place:
            return results
        count = len(signature.outputs)
        self._state |= dict(zip(signature.state, results[count:], strict=True))
        return results[:count]


class ModuleSession(abc.ABC):
    """A session whose state is a module's tensors at `paths`, and the state of its `artifacts`."""

    module: Any
    paths: Sequence[str]
    artifacts: Sequence[Any] = ()

    @abc.abstractmethod
    def set_tensors(self, tensors: State) -> None:
        """Puts the module in its initial state, except for copies of these tensors, by path."""

    def attribute(self, path: str) -> Any:
        return operator.attrgetter(path)(self.module) if path else self.module

    def copy_tensors(self) -> dict[str, torch.Tensor]:
        return {path: self.attribute(path).detach().clone() for path in self.paths}

    def reset(self) -> None:
        with torch.inference_mode(False):
            self.set_tensors({})
        for artifact in self.artifacts:
            artifact.reset()

    def snapshot(self) -> tuple[State, list[Any]]:
        return self.copy_tensors(), [each._session.snapshot() for each in self.artifacts]

    def restore(self, snapshot: tuple[State, list[Any]]) -> None:
        tensors, artifact_states = snapshot
        with torch.inference_mode(False):
            self.set_tensors(tensors)
        for artifact, state in zip(self.artifacts, artifact_states, strict=True):
            artifact._session.restore(state)
