"""Keeps each instance's state, for back ends whose functions take the state as arguments."""

import abc
from typing import Any

from torch_artifacts import arrays
from torch_artifacts.backends.interface import Session, State
from torch_artifacts.backends.recovery import recoverable
from torch_artifacts.signature import MethodSignature, Signature, TensorSpec


class BaseProgram(abc.ABC):
    """Implements instances, reset, snapshots and recovery from failed calls on top of `run`."""

    uses_torch = False
    needs_recovery = False  # Whether `run` may fail after it has written to the state.

    def __init__(self, signature: Signature, initial_state: State) -> None:
        self.signature, self.initial_state = signature, initial_state
        self.state_specs = {spec.name: spec for spec in signature.state}

    @abc.abstractmethod
    def run(self, method: MethodSignature, state: list[Any], inputs: list[Any]) -> list[Any]:
        """Returns the outputs, followed by the new state unless all of it was updated in place.

        The state is in the order of `method.state`, and the inputs are checked and in their
        compiled layout. The caller may write to the outputs, so they must not share memory with
        inputs, weights or state. Calls on different instances may come from several threads.
        """

    def copy_in(self, spec: TensorSpec, array: arrays.Array) -> Any:
        """Returns a copy of a state tensor, in the form that `run` takes."""
        return arrays.copy(spec, array)

    def copy_out(self, spec: TensorSpec, value: Any) -> arrays.Array:
        """Returns a copy of a state tensor that is in the form that `run` takes."""
        return arrays.copy(spec, value)

    def new_session(self) -> Session:
        session = _Session(self)
        return recoverable(session, self.signature) if self.needs_recovery else session


class _Session:
    def __init__(self, program: BaseProgram) -> None:
        self._program, self._methods = program, program.signature.methods
        self.reset()

    def reset(self) -> None:
        self.restore(self._program.initial_state)

    def snapshot(self) -> State:
        specs, copy_out = self._program.signature.state, self._program.copy_out
        return {spec.name: copy_out(spec, self._state[spec.name]) for spec in specs}

    def restore(self, snapshot: State) -> None:
        specs, copy_in = self._program.signature.state, self._program.copy_in
        self._state = {spec.name: copy_in(spec, snapshot[spec.name]) for spec in specs}

    def run(self, method: str, inputs: list[Any]) -> list[Any]:
        program, signature = self._program, self._methods[method]
        if not signature.state:
            return program.run(signature, [], inputs)
        results = program.run(signature, [self._state[name] for name in signature.state], inputs)
        count = len(signature.outputs)
        self._state.update(zip(signature.state, results[count:], strict=False))
        return results[:count]
