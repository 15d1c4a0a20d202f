"""The plan by which linking turns a checkpoint into the weights that kernels read.

What depends on weights alone is not compiled. It is recorded here as steps, without any value, and
PyTorch runs them at link time. So new weights need no compiler.
"""

import dataclasses
import functools
import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_artifacts.signature import dtype_name
from torch_kernels import packing
from torch_kernels.quant import groups
from torch_kernels.quant import weights as quantized_weights

_NAMED_IN_TORCH = (torch.dtype, torch.layout, torch.memory_format)


@dataclasses.dataclass(frozen=True)
class Step:
    number: int


class WeightPlan:
    def __init__(self) -> None:
        self.steps: list[dict[str, Any]] = []
        self._examples: list[Any] = []  # Each step's result, on the meta device.
        self._numbers: dict[str, int] = {}

    def read(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Step:
        return self._add({"weight": name}, torch.empty(shape, dtype=dtype, device="meta"))

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Step:
        """Adds a call of an ATen operator, `getitem` or a function in packing or quant."""
        is_aten = isinstance(function, torch._ops.OpOverload)
        step = {
            "function": str(function) if is_aten else function.__name__,
            "arguments": pytree.tree_map(_encode, [args, kwargs]),
        }
        args, kwargs = pytree.tree_map_only(Step, self.example, (args, kwargs))
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        result = _row_major(function(*args, **kwargs))
        return self._add(step, result.to("meta") if isinstance(result, torch.Tensor) else result)

    def example(self, step: Step) -> Any:
        return self._examples[step.number]

    def to_json(self, used: Iterable[int]) -> dict[str, Any]:
        """Returns the steps, with the dtype and length of each result in `used`."""
        examples = {number: self._examples[number] for number in sorted(used)}
        results = {number: [dtype_name(x.dtype), x.numel()] for number, x in examples.items()}
        return {"steps": self.steps, "results": results}

    def _add(self, step: dict[str, Any], example: Any) -> Step:
        number = self._numbers.setdefault(json.dumps(step), len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
            self._examples.append(example)
        return Step(number)


def merge(steps: list[dict[str, Any]], more: Sequence[Mapping[str, Any]]) -> list[int]:
    """Adds those of another plan's steps that `steps` lacks. Returns the new number of each."""
    known, numbers = {json.dumps(step): n for n, step in enumerate(steps)}, list[int]()

    def renumbered(node: dict[str, Any]) -> dict[str, Any]:
        return {"step": numbers[node["step"]]} if node.keys() == {"step"} else node

    for given in more:
        step = json.loads(json.dumps(given), object_hook=renumbered)
        numbers.append(known.setdefault(json.dumps(step), len(steps)))
        if numbers[-1] == len(steps):
            steps.append(step)
    return numbers


def evaluate(
    steps: Sequence[Mapping[str, Any]], number: int, read: Callable[[str], torch.Tensor]
) -> torch.Tensor:
    """Runs one step and those that it needs. `read` returns a checkpoint's tensor by name."""

    @functools.cache
    def result(number: int) -> Any:
        step = steps[number]
        if "weight" in step:
            return read(step["weight"])
        args, kwargs = step["arguments"]
        named = {name: decode(each) for name, each in kwargs.items()}
        return _row_major(_function(step["function"])(*decode(args), **named))

    def decode(argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [decode(each) for each in argument]
        if not isinstance(argument, dict):
            return argument
        return result(argument["step"]) if "step" in argument else getattr(torch, argument["torch"])

    tensor: torch.Tensor = result(number)
    result.cache_clear()
    return tensor


def _row_major(result: Any) -> Any:
    """Makes a tensor contiguous, so that a later step can take any view of it."""
    return result.contiguous() if isinstance(result, torch.Tensor) else result


def _encode(argument: Any) -> Any:
    if isinstance(argument, Step):
        return {"step": argument.number}
    if isinstance(argument, _NAMED_IN_TORCH):
        return {"torch": str(argument).removeprefix("torch.")}
    return str(argument) if isinstance(argument, torch.device) else argument


def _function(name: str) -> Any:
    if name.startswith(("aten.", "prims.")):
        return operator.attrgetter(name)(torch.ops)
    return {
        "getitem": operator.getitem,
        **vars(packing),
        **vars(quantized_weights),
        **vars(groups),
    }[name]
