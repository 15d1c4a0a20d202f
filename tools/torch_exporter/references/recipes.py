"""How a call's inputs are made. A stored recipe must give the same inputs in every release."""

import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts.arguments import check_tensors, flatten_arguments
from torch_artifacts.errors import InputError
from torch_artifacts.signature import DTYPES, MethodSignature, Signature
from torch_exporter.errors import ExportError
from torch_exporter.model.arguments import Arguments
from torch_exporter.model.budget import Budget
from torch_exporter.model.user_model import UserModel

# {"seed", "sizes", "vary"} for the inputs function, or {"seed", "case", "call"} for `cases`.
Recipe = Mapping[str, Any]


class InputMaker:
    def __init__(self, model: UserModel, signature: Signature) -> None:
        self._model = model
        self._signature = signature
        self.user_cases = functools.cache(model.user_cases)

    def make(self, method: str, recipe: Recipe) -> dict[str, torch.Tensor]:
        """The flat inputs, by name."""
        if "case" in recipe:
            _, arguments = self.user_cases(recipe["seed"])[recipe["case"]][recipe["call"]]
            return self.flatten(method, arguments, f"case '{recipe['case']}' of `cases`")
        inputs = self._generate(method, recipe["sizes"], recipe["seed"])
        if recipe["vary"]:
            noise = torch.Generator().manual_seed(recipe["seed"])
            for name in self.fixed_floats(method, recipe["sizes"]):
                # Positive, so that an input which must be stays so.
                offsets = torch.rand(inputs[name].shape, generator=noise)
                inputs[name] = inputs[name] + offsets.to(inputs[name].dtype)
        return inputs

    def fixed_floats(self, method: str, sizes: Mapping[str, int]) -> list[str]:
        """Float inputs that would not tell `x + x` from `x + y`: seedless, or given twice."""
        first, second = (self._generate(method, sizes, seed) for seed in (1, 2))
        return [
            name
            for name, tensor in first.items()
            if tensor.is_floating_point()
            and any(
                tensor.dtype == other.dtype and torch.equal(tensor, other)
                for other in (second[name], *(first[key] for key in first if key != name))
            )
        ]

    def _generate(
        self, method: str, sizes: Mapping[str, int], seed: int
    ) -> dict[str, torch.Tensor]:
        smallest = {name: dim.min for name, dim in self._model.spec.dims.items()}
        size = input_bytes(self._signature.methods[method], smallest | dict(sizes))
        Budget(f"the inputs of '{method}' at {dict(sizes)}").spend(size)
        arguments = self._model.inputs(method, smallest | dict(sizes), seed)
        return self.flatten(method, arguments, f"the inputs function at {dict(sizes)}")

    def flatten(self, name: str, arguments: Arguments, origin: str) -> dict[str, torch.Tensor]:
        method = self._signature.methods.get(name)
        if not method:
            raise ExportError(f"{origin} calls '{name}', which is not in `methods`.")
        try:
            leaves = flatten_arguments(method, arguments.args, arguments.kwargs)
            check_tensors(method, self._signature.dims, leaves)
        except InputError as error:
            raise ExportError(f"{origin} does not fit '{name}': {error}.") from None
        return {spec.name: leaf.detach() for spec, leaf in zip(method.inputs, leaves, strict=True)}


def input_bytes(method: MethodSignature, sizes: Mapping[str, int]) -> int:
    return sum(math.prod(x.shape_at(sizes)) * DTYPES[x.dtype].itemsize for x in method.inputs)


def digest(inputs: Mapping[str, torch.Tensor]) -> str:
    hashed = hashlib.sha256()
    for name, tensor in inputs.items():
        hashed.update(f"{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        flat = tensor.clone(memory_format=torch.contiguous_format).reshape(-1)
        hashed.update(flat.view(torch.uint8).numpy().data)
    return hashed.hexdigest()
