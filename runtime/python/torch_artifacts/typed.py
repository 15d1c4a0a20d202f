"""Support code for the classes that py_artifact_library generates."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import InputError
from torch_artifacts.optional_torch import HAS_TORCH

__all__ = ["Tensor", "calls"]

# What a method takes and returns: a torch tensor, a NumPy array or any other DLPack tensor.
if TYPE_CHECKING:
    import torch

    Tensor: TypeAlias = torch.Tensor | Any
elif HAS_TORCH:
    from torch import Tensor
else:
    from numpy import ndarray as Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])


def calls(method: str, original_names: Mapping[str, str]) -> Callable[[_Function], _Function]:
    """Returns a decorator that turns a typed stub into a call of the artifact's method.

    `original_names` maps the stub's parameter names to the model's, where they differ.
    """

    def decorate(declaration: _Function) -> _Function:
        @functools.wraps(declaration)
        def call(self: Artifact, /, *args: Any, **kwargs: Any) -> Any:
            if not kwargs:
                return self.method(method)(*args)
            named = {original_names.get(name, name): value for name, value in kwargs.items()}
            if len(named) < len(kwargs):
                raise InputError(f"{method}: two of the keywords {list(kwargs)} mean one argument")
            return self.method(method)(*args, **named)

        return cast(_Function, call)

    return decorate
