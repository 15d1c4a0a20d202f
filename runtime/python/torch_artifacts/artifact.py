"""A loaded artifact, whatever its back end."""

import contextlib
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from torch_artifacts import backends, preflight
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.forking import delay_fork
from torch_artifacts.manifest import SUFFIX, Manifest
from torch_artifacts.method import Method


def read_manifest_of(given: Path) -> Manifest:
    """Returns the manifest, given its own path or its artifact's."""
    # Symlinks are not resolved: under Bazel, their targets may be in different folders.
    is_manifest = given.name.endswith(SUFFIX)
    manifest = Manifest.read(given if is_manifest else given.parent / (given.stem + SUFFIX))
    if not is_manifest and given.name not in (file.name for file in manifest.files):
        raise LoadError(f"The manifest of {given} describes {manifest.files[0].name} instead.")
    return manifest


class Artifact(torch.nn.Module):
    """A loaded model, which is called like the original. Any number of threads may call it.

    As a module it has no parameters, does not propagate gradients, and stays on its device.
    """

    def __init__(self, manifest: Manifest, program: backends.Program, device: torch.device) -> None:
        super().__init__()
        self.training = False
        self.manifest = manifest
        self.device = device  # The device of its inputs and outputs.
        self._program = program
        self._session = program.new_session()
        self._lock = threading.Lock() if manifest.signature.state else None
        dims, methods = manifest.signature.dims, manifest.signature.methods
        self._methods = {
            name: Method(signature, dims, device, self._session, self._lock)
            for name, signature in methods.items()
        }
        self._default = next(iter(methods)) if len(methods) == 1 else "forward"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        threads: int | None = None,
        verify: bool = True,
    ) -> Self:
        """Loads an artifact, or raises LoadError. It never starts a compiler.

        Args:
            path: The artifact or its manifest. Both must be in the same folder.
            device: Where to run, such as "cuda:1". A GPU artifact defaults to the current GPU.
            threads: How many threads a call uses. By default, the back end's own setting.
            verify: Whether to check each file's SHA-256. Sizes are always checked.
        """
        if threads is not None and (type(threads) is not int or threads < 1):
            raise LoadError(f"threads must be a positive integer, got {threads!r}.")
        given = Path(path)
        manifest = read_manifest_of(given)
        chosen = preflight.check_hardware(manifest.target, None if device is None else str(device))
        preflight.check_files(manifest, given.parent, digests=verify)
        with delay_fork():
            return cls(manifest, backends.load(manifest, given.parent, threads, chosen), chosen)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, or the only method."""
        return self.method(self._default)(*args, **kwargs)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Returns the model's method of that name, unless this class uses the name."""
            if "manifest" in vars(self) and name in self.manifest.signature.methods:
                return self.method(name)
            return super().__getattr__(name)

    def __getstate__(self) -> Any:
        raise TypeError(
            "An artifact cannot be pickled or copied. Load it again, call new_instance(), or save "
            "it within a torchscript_module."
        )

    def method(self, name: str) -> Method:
        """Returns the model's method of that name, or raises InputError."""
        methods = self._methods
        if name not in methods:
            raise InputError(f"there is no method '{name}'; the artifact has {', '.join(methods)}")
        return methods[name]

    def reset(self) -> None:
        """Restores the initial state."""
        with delay_fork(), self._lock or contextlib.nullcontext():
            self._session.reset()

    def new_instance(self) -> Self:
        """Returns another instance that shares the code and weights, with its own initial state."""
        with delay_fork():
            return type(self)(self.manifest, self._program, self.device)


load = Artifact.load
