"""A loaded artifact, whatever its back end."""

import contextlib
import dataclasses
import functools
import os
import threading
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from torch_artifacts import backends, cpus, preflight, saved_state
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.forking import delay_fork
from torch_artifacts.manifest import SUFFIX, Manifest
from torch_artifacts.method import Method
from torch_artifacts.optional_torch import HAS_TORCH
from torch_artifacts.tasks import generation

if TYPE_CHECKING or HAS_TORCH:
    import torch
    from torch.nn import Module

    from torch_artifacts.tensor_method import TensorMethod
else:

    class Module:
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return self.forward(*args, **kwargs)

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")


def read_manifest_of(given: Path) -> Manifest:
    """Returns the manifest, given its own path or its artifact's."""
    # Symlinks are not resolved: under Bazel, their targets may be in different folders.
    is_manifest = given.name.endswith(SUFFIX)
    manifest = Manifest.read(given if is_manifest else given.parent / (given.stem + SUFFIX))
    if not is_manifest and given.name not in (file.name for file in manifest.files):
        raise LoadError(f"The manifest of {given} describes {manifest.code().name} instead.")
    return manifest


@dataclasses.dataclass(frozen=True)
class _Loaded:
    """What all instances of an artifact share."""

    manifest: Manifest
    program: backends.Program
    device: str
    cpu: str
    assets: Mapping[str, bytes]


class Artifact(Module):
    """A loaded model, which is called like the original. Any number of threads may call it.

    If torch is installed it is an nn.Module, which has no parameters, does not propagate gradients,
    and stays on its device.
    """

    def __init__(self, loaded: _Loaded) -> None:
        super().__init__()
        self.training = False
        self.manifest = loaded.manifest
        self.cpu_level = loaded.cpu  # The CPU level of the code that it runs.
        self.assets = loaded.assets  # The content of each asset, by its file's name.
        self.device: Any = loaded.device  # Where its tensors are. With torch, it is a torch.device.
        self._loaded, self._session = loaded, loaded.program.new_session()
        signature = self.manifest.signature
        self._lock = threading.Lock() if signature.state else None
        bind: Any = Method
        if HAS_TORCH:
            self.device = device = torch.device(loaded.device)
            bind = functools.partial(TensorMethod, device, loaded.program.uses_torch)
        self._methods: dict[str, Method] = {
            name: bind(method, signature.dims, self._session, self._lock)
            for name, method in signature.methods.items()
        }
        self._default = next(iter(self._methods)) if len(self._methods) == 1 else "forward"

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: "str | torch.device | None" = None,
        threads: int | None = None,
        verify: bool = True,
        mmap: bool = False,
        cpu: str | None = None,
    ) -> Self:
        """Loads an artifact, or raises LoadError. It never starts a compiler.

        Args:
            path: The artifact or its manifest. Both must be in the same folder.
            device: Where to run, such as "cuda:1". A GPU artifact defaults to the current GPU.
            threads: How many threads a call uses. By default, the CPUs that the process may use.
            verify: Whether to check each file's SHA-256. Sizes are always checked.
            mmap: Whether to map the weights, so that all processes which load them share one copy.
                The files must then not be overwritten while the artifact is loaded.
            cpu: The CPU level to run. By default, the best that the artifact and the CPU have.
        """
        if threads is not None and (type(threads) is not int or threads < 1):
            raise LoadError(f"threads must be a positive integer, got {threads!r}.")
        folder, manifest = Path(path).parent, read_manifest_of(Path(path))
        device = preflight.check_hardware(manifest.target, None if device is None else str(device))
        cpu = preflight.choose_cpu(manifest.target, cpu)
        preflight.check_files(manifest, folder, digests=verify)
        cpus.available.cache_clear()
        compiled = manifest.signature.with_variants_as_methods()
        request = backends.LoadRequest(
            dataclasses.replace(manifest, signature=compiled), folder, threads, mmap, cpu
        )
        with delay_fork():
            program = backends.load(request, device)
            return cls(_Loaded(manifest, program, device, cpu, _read_assets(manifest, folder)))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls `forward`, or the only method."""
        return self.method(self._default)(*args, **kwargs)

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """Yields the tokens that follow a prompt of token ids. The keywords are transformers'.

        Each call has a KV cache of its own. If the model has a method `generate`, this calls that.
        """
        if "generate" in self._methods:
            return self._methods["generate"](*args, **kwargs)
        return generation.generate(self, *args, **kwargs)

    def generate_batch(self, /, *args: Any, **kwargs: Any) -> Any:
        """Does what `generate` does for a list of prompts, and yields (index of prompt, token).

        As many are decoded together as the model's `batch` dim allows.
        """
        if "generate_batch" in self._methods:
            return self._methods["generate_batch"](*args, **kwargs)
        return generation.generate_batch(self, *args, **kwargs)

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

    def new_instance(self) -> Self:
        """Returns another instance that shares the code and weights, with its own initial state."""
        with delay_fork():
            return type(self)(self._loaded)

    def reset(self) -> None:
        """Restores the initial state."""
        with self._between_calls():
            self._session.reset()

    def save_state(self) -> bytes:
        """Returns a copy of the state, which any artifact of the same model can load."""
        with self._between_calls():
            state = self._session.snapshot()
        return saved_state.serialize(self.manifest, state)

    def load_state(self, saved: bytes) -> None:
        """Replaces the state with what `save_state` returned, or raises InputError."""
        state = saved_state.parse(self.manifest, saved)
        with self._between_calls():
            self._session.restore(state)

    @contextlib.contextmanager
    def _between_calls(self) -> Iterator[None]:
        with delay_fork(), self._lock or contextlib.nullcontext():
            yield


def _read_assets(manifest: Manifest, folder: Path) -> Mapping[str, bytes]:
    """Returns each asset by its path below its first folder, which is named after the artifact."""
    names = [file.name for file in manifest.files if file.role == "asset"]
    try:
        assets = {name.split("/", 1)[-1]: (folder / name).read_bytes() for name in names}
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return types.MappingProxyType(assets)


load = Artifact.load
