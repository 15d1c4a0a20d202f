"""What the runtime needs from a back end: a Program, which makes a Session for each instance."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from torch_artifacts.arrays import Array
from torch_artifacts.manifest import Manifest

State = Mapping[str, Array]  # By name in the signature. It is on the CPU, in any layout.


@dataclasses.dataclass(frozen=True)
class LoadRequest:
    manifest: Manifest
    folder: Path
    threads: int | None = None  # None stands for `cpus.default_threads()`.
    mmap: bool = False  # Whether the program may keep its files mapped.
    cpu: str | None = None  # The CPU level whose code to load.

    def path(self, role: str) -> Path:
        """Returns the path of the artifact's code, weights or state."""
        file = self.manifest.file(role, self.cpu)
        if not file:
            raise ValueError(f"its manifest lists no file of {role}")
        return self.folder / file.name

    @property
    def details(self) -> Mapping[str, Any]:
        """The manifest's details, with those of the chosen CPU level in place of the lowest's."""
        details = self.manifest.details
        return {**details, **details.get("cpu_levels", {}).get(self.cpu, {})}


class Session(Protocol):
    """One instance's state. If the model has state, the runtime makes one call at a time."""

    def run(self, method: str, inputs: list[Any]) -> list[Any]:
        """Returns the method's flat outputs. A call that fails leaves the state as it was."""

    def reset(self) -> None:
        """Restores the initial state."""

    def snapshot(self) -> State:
        """Returns a copy of the state."""

    def restore(self, snapshot: State) -> None:
        """Replaces the state with a copy of the snapshot."""


class Program(Protocol):
    """The loaded code and weights, which all instances of an artifact share."""

    # If true, `run` takes and returns torch tensors. If false, it takes those or NumPy arrays,
    # whichever the caller passed, and returns arrays.
    uses_torch: bool

    def new_session(self) -> Session: ...
