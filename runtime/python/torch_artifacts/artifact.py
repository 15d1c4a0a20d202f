"""A loaded artifact, whatever its back end."""

import contextlib
import os
import threading
from pathlib import Path
from typing import Any

import torch

from torch_artifacts import backends, preflight
from torch_artifacts.arguments import check_tensors, flatten_arguments, in_layout
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import SUFFIX, Manifest
from torch_artifacts.signature import MethodSignature


def load(
    path: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    threads: int | None = None,
    verify: bool = True,
) -> "Artifact":
    """Loads an artifact, or raises LoadError. It never starts a compiler.

    Args:
        path: The artifact or its manifest. The two lie in one folder.
        device: Where to run, such as "cuda:1". By default the CPU or the current GPU, as built.
        threads: How many threads a call uses. By default, the back end's own setting.
        verify: Whether to check each file's SHA-256. Sizes are always checked.
    """
    if threads is not None and (type(threads) is not int or threads < 1):
        raise LoadError(f"threads must be a positive integer, got {threads!r}.")
    # Links are not followed: under Bazel, their targets need not lie side by side.
    given = Path(path)
    is_manifest = given.name.endswith(SUFFIX)
    manifest = Manifest.read(given if is_manifest else given.parent / (given.stem + SUFFIX))
    if not is_manifest and given.name not in (file.name for file in manifest.files):
        raise LoadError(f"The manifest of {given} describes {manifest.files[0].name} instead.")
    chosen = preflight.check_hardware(manifest.target, None if device is None else str(device))
    preflight.check_files(manifest, given.parent, digests=verify)
    return Artifact(manifest, backends.load(manifest, given.parent, threads, chosen), chosen)


class Artifact:
    """Is called like the model that it was built from. Any number of threads may call it."""

    def __init__(self, manifest: Manifest, program: backends.Program, device: torch.device) -> None:
        self.manifest = manifest
        self.device = device  # Where its inputs and outputs are.
        self._program = program
        self._session = program.new_session()
        self._lock = threading.Lock() if manifest.signature.state else contextlib.nullcontext()
        methods = manifest.signature.methods
        self._default = next(iter(methods)) if len(methods) == 1 else "forward"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, or the only method."""
        return self.method(self._default)(*args, **kwargs)

    def method(self, name: str) -> "Method":
        methods = self.manifest.signature.methods
        if name not in methods:
            raise InputError(f"there is no method '{name}'; the artifact has {', '.join(methods)}")
        return Method(self, methods[name])

    def reset(self) -> None:
        """Puts the state back to its initial value."""
        with self._lock:
            self._session.reset()

    def new_instance(self) -> "Artifact":
        """Another instance over the same code and weights, with its own initial state."""
        return Artifact(self.manifest, self._program, self.device)

    def _run(self, method: MethodSignature, leaves: list[Any]) -> list[torch.Tensor]:
        inputs = [in_layout(spec, leaf) for spec, leaf in zip(method.inputs, leaves, strict=True)]
        if torch.is_autocast_enabled(kind := self.manifest.target.device):
            # It would change the dtype of what torch's own kernels hand to compiled code.
            with torch.autocast(kind, enabled=False):
                return self._run(method, inputs)
        with self._lock:
            return self._session.run(method.name, inputs)


class Method:
    """One method of an artifact, bound to that instance's state."""

    def __init__(self, artifact: Artifact, signature: MethodSignature) -> None:
        self.signature = signature
        self._artifact = artifact

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        signature, manifest = self.signature, self._artifact.manifest
        try:
            leaves = flatten_arguments(signature, args, kwargs)
            check_tensors(signature, manifest.signature.dims, leaves, self._artifact.device)
        except InputError as error:
            raise InputError(f"{signature.name}: {error}") from None
        outputs = self._artifact._run(signature, leaves)
        return signature.result.build(iter(outputs).__next__)
