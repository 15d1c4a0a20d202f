"""Builds the user's model, and calls the functions that they name in torch_model."""

import contextlib
import gc
import inspect
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import torch

from torch_artifacts.manifest import sha256_of
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model import checkpoints, sources
from torch_exporter.model.arguments import Arguments
from torch_exporter.model.case_limits import CaseLimits
from torch_exporter.model.spec import ModelSpec


class UserModel:
    """The model in eval mode with its weights loaded, and the functions that make its inputs."""

    def __init__(self, spec: ModelSpec, root: Path) -> None:
        self.spec = spec
        self.smallest_sizes = {name: dim.min for name, dim in spec.dims.items()}
        self._checkpoint = [root / name for name in spec.weights]
        self._not_in_main = f"but {Path(spec.main).name} defines no such function or class"
        self.submodels = {
            name: UserModel(ModelSpec.read(root / path), root)
            for name, path in spec.submodels.items()
        }
        # The fused path of nn.Transformer cannot be exported, and treats padding differently.
        torch.backends.mha.set_fastpath_enabled(False)
        # Rebuilding cannot reveal random weights that were made on import, so the RNG is watched.
        seed_everything(spec.seed or 0)
        before = torch.get_rng_state()
        self.main = sources.import_main(spec, root)
        self.import_roots = [*sources.import_roots(spec, root), str((root / spec.main).parent)]
        self.import_was_random = not torch.equal(before, torch.get_rng_state())
        self.loaded = checkpoints.Loaded()  # This describes the module that was built last.
        self.module = self._build(spec.seed or 0)
        self.methods = self._method_names()
        if spec.metric:
            self.function("metric", spec.metric)  # A wrong name then fails the build, not a test.

    def rebuild(self, seed: int) -> None:
        # Two models and their checkpoint would take three times its size in memory.
        del self.module
        self.loaded = checkpoints.Loaded()
        gc.collect()
        self.module = self._build(seed)

    def weights_source(self) -> dict[str, Any]:
        """Returns the manifest's record of where the weights come from."""
        source: dict[str, Any] = {"source": "factory"}
        if self.spec.seed is not None:
            source = {"source": "seed", "seed": self.spec.seed}
        if self.spec.weights:
            files = [
                {"name": path.name, "size": path.stat().st_size, "sha256": sha256_of(path)}
                for path in self._checkpoint
            ]
            source |= {"source": "checkpoint", "files": files}
        return source

    def entry_point(self, method: str) -> Callable[..., Any]:
        """Returns a method's callable. For `forward` it is the module, so that hooks run."""
        return self.module if method == "forward" else getattr(self.module, method)

    def dims_of(self, method: str) -> list[str]:
        """Returns the dims that the method's inputs function takes."""
        parameters = inspect.signature(self._inputs_function(method)).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return [name for name in self.spec.dims if takes_all or name in parameters]

    def inputs(self, method: str, sizes: Mapping[str, int], seed: int) -> Arguments:
        """Calls the method's inputs function at these sizes, with this random seed."""
        function = self._inputs_function(method)
        kwargs = {name: sizes[name] for name in self.dims_of(method)}
        try:
            inspect.signature(function).bind(**kwargs)
        except TypeError as error:
            raise ExportError(
                f"the inputs function of '{method}' takes {inspect.signature(function)}, but "
                f"`dims` names {list(self.spec.dims)}: {error}. It is called with the names in "
                "`dims` as keywords, so rename the parameter or the dim."
            ) from None
        seed_everything(seed)
        with while_doing(f"making inputs for '{method}' with {kwargs}"):
            return Arguments.of(function(**kwargs))

    def user_cases(self, seed: int) -> dict[str, list[tuple[str, Arguments]]]:
        """Returns the sequences of calls that the `cases` function yields, by name."""
        if not self.spec.cases:
            return {}
        function = self.function("cases", self.spec.cases)
        seed_everything(seed)
        cases: dict[str, list[tuple[str, Arguments]]] = {}
        limits = CaseLimits("`cases`")
        with while_doing("`cases`, which must yield (name, [(method, inputs), ...]),"):
            for name, calls in function():
                # The inputs are copied at once, since a generator may reuse a tensor.
                steps = [(method, Arguments.of(inputs).copy(limits)) for method, inputs in calls]
                if not isinstance(name, str) or name in cases or not steps:
                    raise ExportError(f"`cases`: {name!r} needs a name of its own, and a call.")
                cases[name] = steps
        return cases

    def calibration_data(self, seed: int) -> list[list[tuple[str, Arguments]]]:
        """Returns the sequences of calls that the `calibration` function yields."""
        assert self.spec.calibration
        function = self.function("calibration", self.spec.calibration)
        limits = CaseLimits("`calibration`")
        default = self.methods[0] if len(self.methods) == 1 else "forward"
        seed_everything(seed)
        with while_doing("`calibration`, which must yield inputs or [(method, inputs), ...],"):
            sequences = (_as_calls(item, default) for item in function())
            return [
                [(name, Arguments.of(each).copy(limits)) for name, each in calls]
                for calls in sequences
            ]

    def with_submodules(self, submodules: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
        """Returns a new instance of the model, with these in place of the submodels."""
        return self._build(self.spec.seed or 0, submodules)

    def _build(
        self, seed: int, submodules: Mapping[str, torch.nn.Module] | None = None
    ) -> torch.nn.Module:
        submodules = submodules or {name: each.module for name, each in self.submodels.items()}
        factory = getattr(self.main, self.spec.factory, None)
        if not callable(factory):
            raise ExportError(f"`factory` names '{self.spec.factory}', {self._not_in_main}.")
        seed_everything(seed)
        with (
            _require_unchanged(submodules),
            while_doing(f"`factory` {self.spec.factory}, with `factory_args`,"),
        ):
            module = factory(**self.spec.factory_args, **submodules)
            if not isinstance(module, torch.nn.Module):
                raise ExportError(
                    f"`factory` must give a torch.nn.Module, but gave {type(module).__name__}."
                )
        for name, tensor in named_tensors(module):
            if tensor.device.type != "cpu" or torch.nn.parameter.is_lazy(tensor):
                raise ExportError(f"`factory` must give '{name}' a value on the CPU.")
        if self.spec.factory_loads_weights:
            self.loaded = checkpoints.Loaded([each for _, each in named_tensors(module)])
        elif self._checkpoint:
            with _detached(module, submodules.values()):
                self.loaded = checkpoints.load_into(module, self._checkpoint, self.spec)
        # eval() comes last, since it may merge an adapter or cache a function of the weights.
        with while_doing("eval()"):
            module.eval()
        return module

    def _method_names(self) -> list[str]:
        names = list(self.spec.methods)
        if not names and hasattr(self.module, "get_methods_to_export"):
            with while_doing("get_methods_to_export"):
                names = list(self.function("methods", "get_methods_to_export")())
        names = list(dict.fromkeys(names)) or ["forward"]
        for name in names:
            method = getattr(self.module, name, None)
            if not callable(method) or getattr(method, "__func__", 0) is torch.nn.Module.forward:
                raise ExportError(f"`methods`: {type(self.module).__name__} has no '{name}'.")
        if not isinstance(self.spec.inputs, str) and set(self.spec.inputs) != set(names):
            raise ExportError(
                f"`inputs` has {list(self.spec.inputs)}, but the methods are {names}."
            )
        return names

    def _inputs_function(self, method: str) -> Callable[..., Any]:
        names = self.spec.inputs
        return self.function("inputs", names if isinstance(names, str) else names[method])

    def function(self, attribute: str, name: str) -> Callable[..., Any]:
        """Returns the function in `main`, or the model's method, that an attribute names."""
        function = getattr(self.main, name, None) or getattr(self.module, name, None)
        if not callable(function):
            raise ExportError(
                f"`{attribute}` names '{name}', {self._not_in_main}, nor does the model."
            )
        return function  # type: ignore[no-any-return]


def named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields parameters, buffers, and tensors in plain attributes or in their lists and dicts."""
    yield from model.named_parameters()
    yield from model.named_buffers()
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if name in ("_parameters", "_buffers"):
                continue
            for path, leaf in torch.utils._pytree.tree_leaves_with_path(value):
                if isinstance(leaf, torch.Tensor):
                    yield f"{prefix}.{name}{''.join(map(str, path))}".removeprefix("."), leaf


@contextlib.contextmanager
def _require_unchanged(parts: Mapping[str, torch.nn.Module]) -> Iterator[None]:
    """Raises ExportError if the block changes a submodel, whose artifact is compiled already."""
    before = {
        (name, path): tensor.detach().clone()
        for name, part in parts.items()
        for path, tensor in part.state_dict().items()
    }
    yield
    after = {name: part.state_dict() for name, part in parts.items()}
    for (name, path), old in before.items():
        new = after[name].get(path)
        if new is None or new.dtype != old.dtype or not identical(old, new):
            raise ExportError(
                f"`factory` changes '{path}' of '{name}', but that artifact is compiled already. "
                "Initialize or convert only the module's own parts."
            )


@contextlib.contextmanager
def _detached(model: torch.nn.Module, parts: Collection[torch.nn.Module]) -> Iterator[None]:
    """Detaches the submodels for the block, since they have their own checkpoints."""
    with contextlib.ExitStack() as stack:
        for owner in list(model.modules()):
            for name, child in owner._modules.items():
                if any(child is part for part in parts):
                    stack.callback(owner._modules.__setitem__, name, child)
                    owner._modules[name] = None
        yield


def _as_calls(item: Any, default_method: str) -> Any:
    """Converts an item that `calibration` yields to a list of (method, inputs)."""
    if not isinstance(item, list):
        return [(default_method, item)]
    if all(isinstance(each, tuple) and each and isinstance(each[0], str) for each in item):
        return item
    return [(default_method, tuple(item))]  # A DataLoader yields its arguments in a list.


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Returns whether shapes and values are equal, counting NaN as equal to NaN."""
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
