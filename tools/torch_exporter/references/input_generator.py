"""Makes a call's inputs from a recipe: the seed and sizes that a case file stores for them.

A stored recipe must give the same inputs in every release.
"""

import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import torch

from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.tensors import DTYPES, check_tensors
from torch_exporter.errors import ExportError
from torch_exporter.model.arguments import Arguments
from torch_exporter.model.case_limits import CaseLimits
from torch_exporter.model.user_model import UserModel

# {"seed", "sizes", "vary"} for the inputs function, or {"seed", "case", "call"} for `cases`.
Recipe = Mapping[str, Any]


class InputGenerator:
    def __init__(self, model: UserModel, signature: Signature) -> None:
        self.model = model
        self.signature = signature
        self.user_cases = functools.cache(model.user_cases)

    def make(self, method: str, recipe: Recipe) -> dict[str, torch.Tensor]:
        """Returns the flat inputs that the recipe describes, by name."""
        if "case" in recipe:
            _, arguments = self.user_cases(recipe["seed"])[recipe["case"]][recipe["call"]]
            return self.flatten(method, arguments, f"case '{recipe['case']}' of `cases`")
        inputs = self._generate(method, recipe["sizes"], recipe["seed"])
        if recipe["vary"]:
            noise = torch.Generator().manual_seed(recipe["seed"])
            for name in self.unvaried_floats(method, recipe["sizes"]):
                # The offsets are positive, so that a positive input stays positive.
                offsets = torch.rand(inputs[name].shape, generator=noise)
                inputs[name] = inputs[name] + offsets.to(inputs[name].dtype)
        return inputs

    def unvaried_floats(self, method: str, sizes: Mapping[str, int]) -> list[str]:
        """Returns the float inputs that ignore the seed or equal another, and so hide mix-ups."""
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
        all_sizes = self.model.smallest_sizes | dict(sizes)
        size = input_bytes(self.signature.methods[method], all_sizes)
        CaseLimits(f"the inputs of '{method}' at {dict(sizes)}").count_call(size)
        arguments = self.model.inputs(method, all_sizes, seed)
        return self.flatten(method, arguments, f"the inputs function at {dict(sizes)}")

    def flatten(self, name: str, arguments: Arguments, origin: str) -> dict[str, torch.Tensor]:
        """Returns the arguments' tensors by name, after checking them against the signature."""
        method = self.signature.methods.get(name)
        if not method:
            raise ExportError(f"{origin} calls '{name}', which is not in `methods`.")
        try:
            leaves = arguments.flatten(method)
            check_tensors(method, self.signature.dims, leaves)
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
