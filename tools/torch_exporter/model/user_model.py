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

from torch_artifacts.manifest import File
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model import checkpoints, sources
from torch_exporter.model.arguments import Arguments
from torch_exporter.model.budget import Budget
from torch_exporter.model.spec import ModelSpec


class UserModel:
    def __init__(self, spec: ModelSpec, root: Path) -> None:
        self.spec = spec
        self._checkpoint = [root / name for name in spec.weights]
        self.submodels = {
            name: UserModel(ModelSpec.read(root / path), root)
            for name, path in spec.submodels.items()
        }
        # The fused path of nn.Transformer cannot be exported, and treats padding differently.
        torch.backends.mha.set_fastpath_enabled(False)
        # Weights made on import cannot be told from chosen ones by building the model twice.
        _seed_everything(spec.seed or 0)
        before = torch.get_rng_state()
        self.main = sources.import_main(spec, root)
        self.module_name = self.main.__name__
        self.import_roots = [*sources.import_roots(spec, root), str((root / spec.main).parent)]
        self.import_was_random = not torch.equal(before, torch.get_rng_state())
        self.loaded = checkpoints.Loaded()  # Into the module that was built last.
        self.module = self._build(spec.seed or 0)
        self.methods = self._method_names()

    def rebuild(self, seed: int) -> None:
        # Two models and their checkpoint would take three times its size in memory.
        del self.module
        self.loaded = checkpoints.Loaded()
        gc.collect()
        self.module = self._build(seed)

    def weights_source(self) -> dict[str, Any]:
        source: dict[str, Any] = {"source": "factory"}
        if self.spec.seed is not None:
            source = {"source": "seed", "seed": self.spec.seed}
        if self.spec.weights:
            files = [vars(File.of(path)) for path in self._checkpoint]
            source |= {"source": "checkpoint", "files": files}
        return source

    def entry_point(self, method: str) -> Callable[..., Any]:
        """`forward` is called through the module, so that its hooks run."""
        return self.module if method == "forward" else getattr(self.module, method)

    def dims_of(self, method: str) -> list[str]:
        """The dims that the method's inputs function takes."""
        parameters = inspect.signature(self._inputs_function(method)).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return [name for name in self.spec.dims if takes_all or name in parameters]

    def inputs(self, method: str, sizes: Mapping[str, int], seed: int) -> Arguments:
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
        _seed_everything(seed)
        with while_doing(f"making inputs for '{method}' with {kwargs}"):
            return Arguments.of(function(**kwargs))

    def user_cases(self, seed: int) -> dict[str, list[tuple[str, Arguments]]]:
        """The sequences of calls that the `cases` function yields, by name."""
        if not self.spec.cases:
            return {}
        function = self._function("cases", self.spec.cases)
        _seed_everything(seed)
        cases: dict[str, list[tuple[str, Arguments]]] = {}
        budget = Budget("`cases`")
        with while_doing("`cases`, which must yield (name, [(method, inputs), ...]),"):
            for name, calls in function():
                # Copied at once, since a generator may fill the same tensor again.
                steps = [(method, Arguments.of(inputs).copy(budget)) for method, inputs in calls]
                if not isinstance(name, str) or name in cases or not steps:
                    raise ExportError(f"`cases`: {name!r} needs a name of its own, and a call.")
                cases[name] = steps
        return cases

    def calibration_data(self, seed: int) -> list[list[tuple[str, Arguments]]]:
        """The sequences of calls that the `calibration` function yields."""
        assert self.spec.calibration
        function = self._function("calibration", self.spec.calibration)
        budget = Budget("`calibration`")
        default = self.methods[0] if len(self.methods) == 1 else "forward"
        _seed_everything(seed)
        with while_doing("`calibration`, which must yield inputs or [(method, inputs), ...],"):
            sequences = (_as_calls(item, default) for item in function())
            return [
                [(name, Arguments.of(each).copy(budget)) for name, each in calls]
                for calls in sequences
            ]

    def rebuilt_over(self, submodules: Mapping[str, torch.nn.Module]) -> torch.nn.Module:
        """The same model, with these in place of the submodels."""
        return self._build(self.spec.seed or 0, submodules)

    def _build(
        self, seed: int, submodules: Mapping[str, torch.nn.Module] | None = None
    ) -> torch.nn.Module:
        submodules = submodules or {name: each.module for name, each in self.submodels.items()}
        factory = getattr(self.main, self.spec.factory, None)
        if not callable(factory):
            raise ExportError(f"`factory` names '{self.spec.factory}', {self._not_in_main()}.")
        _seed_everything(seed)
        with (
            _left_alone(submodules),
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
        if self._checkpoint:
            with _without(module, submodules.values()):
                self.loaded = checkpoints.load_into(module, self._checkpoint, self.spec)
        # Only now, since eval() may merge an adapter or cache something made from the weights.
        with while_doing("eval()"):
            module.eval()
        return module

    def _method_names(self) -> list[str]:
        names = list(self.spec.methods)
        if not names and hasattr(self.module, "get_methods_to_export"):
            with while_doing("get_methods_to_export"):
                names = list(self._function("methods", "get_methods_to_export")())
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
        return self._function("inputs", names if isinstance(names, str) else names[method])

    def _function(self, attribute: str, name: str) -> Callable[..., Any]:
        function = getattr(self.main, name, None) or getattr(self.module, name, None)
        if not callable(function):
            raise ExportError(
                f"`{attribute}` names '{name}', {self._not_in_main()}, nor does the model."
            )
        return function  # type: ignore[no-any-return]

    def _not_in_main(self) -> str:
        return f"but {Path(self.spec.main).name} defines no such function or class"


def named_tensors(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters, buffers, and tensors that are plain attributes or lie in a list or dict."""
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
def _left_alone(parts: Mapping[str, torch.nn.Module]) -> Iterator[None]:
    """The artifacts were built from these models as they were."""
    before = {
        name: [(path, tensor.detach().clone()) for path, tensor in part.state_dict().items()]
        for name, part in parts.items()
    }
    yield
    for name, tensors in before.items():
        now = parts[name].state_dict()
        for path, tensor in tensors:
            if (
                path not in now
                or now[path].dtype != tensor.dtype
                or not identical(tensor, now[path])
            ):
                raise ExportError(
                    f"`factory` changes '{path}' of '{name}', but that artifact is compiled "
                    "already. Initialize or convert only the module's own parts."
                )


@contextlib.contextmanager
def _without(model: torch.nn.Module, parts: Collection[torch.nn.Module]) -> Iterator[None]:
    """They bring their own weights."""
    places = [
        (owner, name, child)
        for owner in model.modules()
        for name, child in owner._modules.items()
        if any(child is part for part in parts)
    ]
    for owner, name, _ in places:
        owner._modules[name] = None
    yield
    for owner, name, child in places:
        owner._modules[name] = child


def _as_calls(item: Any, default_method: str) -> Any:
    if not isinstance(item, list):
        return [(default_method, item)]
    if all(isinstance(each, tuple) and each and isinstance(each[0], str) for each in item):
        return item
    return [(default_method, tuple(item))]  # A DataLoader yields its arguments in a list.


def identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.shape == second.shape and bool(
        ((first == second) | (first.isnan() & second.isnan())).all()
    )


def _seed_everything(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed % 2**32)
    torch.manual_seed(seed)
