"""Scores a model or its artifact with the function that torch_model's `metric` names."""

import copy
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_artifacts import Artifact, InputError
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.user_model import UserModel, seed_everything

_SEED = 5000


class Metric:
    def __init__(self, model: UserModel, *, has_state: bool) -> None:
        assert model.spec.metric
        self.name, self.max_drop = model.spec.metric, model.spec.max_drop
        self._model, self._has_state = model, has_state
        self._function = model.function("metric", self.name)
        self._takes_reference = "reference" in inspect.signature(self._function).parameters

    @functools.cached_property
    def baseline(self) -> float:
        """Eager PyTorch's score."""
        if math.isnan(score := self._score(self._eager())):
            raise ExportError(f"`metric` {self.name} gives NaN for eager PyTorch.")
        return score

    def of_artifact(self, artifact: Artifact) -> float | None:
        """Returns the score, or None if the metric makes a call that the rule left out."""
        artifact.reset()
        try:
            return self._score(artifact if artifact.device.type == "cpu" else _OnCpu(artifact))
        except ExportError as error:
            own, model = artifact.manifest.signature, self._model
            sizes = [[(x.min, x.max) for x in (own.dims[n], model.spec.dims[n])] for n in own.dims]
            is_narrower = len(own.methods) < len(model.methods) or any(a != b for a, b in sizes)
            if is_narrower and isinstance(error.__cause__, InputError | AttributeError):
                return None
            raise

    def is_too_low(self, score: float) -> bool:
        drop = self.baseline - score  # A drop of just `max_drop` may round to slightly more.
        return not (
            score == self.baseline or drop <= self.max_drop or math.isclose(drop, self.max_drop)
        )

    def describe(self, score: float) -> str:
        return (
            f"{self.name} is {score:.6g}, against {self.baseline:.6g} in eager PyTorch. "
            f"`max_drop` is {self.max_drop:g}."
        )

    def _eager(self) -> torch.nn.Module:
        return copy.deepcopy(self._model.module) if self._has_state else self._model.module

    def _score(self, candidate: torch.nn.Module) -> float:
        reference = {"reference": self._eager()} if self._takes_reference else {}
        seed_everything(_SEED)  # Every candidate then gets the same data, even if it is random.
        with while_doing(f"`metric` {self.name}, which must return one number,"), torch.no_grad():
            return float(self._function(candidate, **reference))


class _OnCpu(torch.nn.Module):
    """Lets a GPU artifact take and return tensors on the CPU, as the eager model does."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__()
        for name in artifact.manifest.signature.methods:
            setattr(self, name, functools.partial(_call, artifact.method(name), artifact.device))


def _call(method: Callable[..., Any], device: torch.device, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
    return pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, method(*args, **kwargs))
