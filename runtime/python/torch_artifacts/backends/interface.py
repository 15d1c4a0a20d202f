"""What the runtime needs from a back end: a Program, which makes a Session for each instance."""

from typing import Any, Protocol

import torch


class Session(Protocol):
    """One instance's state. If the model has state, the runtime makes one call at a time."""

    def run(self, method: str, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        """Returns the method's flat outputs. A call that fails leaves the state as it was."""

    def reset(self) -> None:
        """Restores the initial state."""

    def snapshot(self) -> Any:
        """Returns the state for `restore`, in a form that later calls do not change."""

    def restore(self, snapshot: Any) -> None: ...


class Program(Protocol):
    """The loaded code and weights, which all instances of an artifact share."""

    def new_session(self) -> Session: ...
