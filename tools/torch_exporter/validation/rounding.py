"""Simulates rounding errors in eager PyTorch, to learn how much they move a model's outputs.

A compiler reorders sums and fuses operators, so it rounds differently. Most models barely notice,
but one that subtracts nearly equal numbers, or takes an argmax, can magnify that without limit.

`TorchDispatchMode` is the documented way to see every operator, though its module is private.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_artifacts.signature import dtype_name
from torch_artifacts.testing.cases import Call, Expected

aten = torch.ops.aten
# The largest relative error that is added to a result. The wide types get four units in the last
# place, since their sums are rounded after each term. The others accumulate in a wider type.
_RELATIVE_ERROR = {
    "float64": 2**-50,
    "float32": 2**-21,
    "tf32": 2**-10,
    "float16": 2**-10,
    "bfloat16": 2**-7,
    "int8": 2**-4,
    "int4": 2**-2,
}


class SimulatedRounding(TorchDispatchMode):
    """While it is active, each operator's float results get a small random error.

    `sort` and `topk` also order equal values by the seed, since PyTorch leaves that open.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: int, reduced_precision: str | None = None) -> None:
        """`reduced_precision` is the artifact's `precision` or `quantize`, if it has either."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._generator = torch.Generator().manual_seed(seed)
        self._min_error = _RELATIVE_ERROR[reduced_precision] if reduced_precision else 0.0
        self._last_tie_first = seed % 2 == 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        func = {aten.sort.default: self._sort, aten.topk.default: self._topk}.get(func, func)
        result = func(*args, **(kwargs or {}))
        schema = getattr(func, "_schema", None)
        if schema and any(each.alias_info for each in schema.returns):
            return result  # A view, or an update in place, must keep its memory.
        return pytree.tree_map_only(torch.Tensor, self.perturbed, result)

    def _sort(self, x: torch.Tensor, dim: int = -1, descending: bool = False) -> Any:
        # Flipping a stable sort in the other direction reverses only the ties.
        result = x.sort(stable=True, dim=dim, descending=descending != self._last_tie_first)
        return tuple(each.flip(dim) if self._last_tie_first else each for each in result)

    def _topk(self, x: torch.Tensor, k: int, dim: int = -1, largest: bool = True, *_: Any) -> Any:
        ordered = self._sort(x, dim, largest)
        return tuple(each.narrow(dim, 0, k).contiguous() if x.dim() else each for each in ordered)

    def perturbed(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a copy with the error. Small whole numbers are exact, and stay as they are."""
        error = _RELATIVE_ERROR.get(dtype_name(tensor.dtype))
        if not error or not tensor.is_floating_point() or tensor.layout is not torch.strided:
            return tensor
        error = max(error, self._min_error)
        wide = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        factors = torch.empty_like(wide).uniform_(1 - error, 1 + error, generator=self._generator)
        is_exact = (wide == wide.round()) & (wide.abs() * error < 2)
        moved = (wide * factors).to(tensor.dtype)
        return torch.where(is_exact | moved.isinf(), tensor, moved)


def with_rounding_error(exact: Expected, others: Sequence[Expected]) -> Expected:
    """Records in an output how far it moved in these runs of the same call with rounding."""
    alike = [x.values for x in others if x.shape == exact.shape and x.values.numel()]
    if not alike or not exact.values.is_floating_point():
        return exact
    errors = (torch.stack(alike) - exact.values).abs().nan_to_num(0, 0)
    return dataclasses.replace(exact, rounding_error=float(errors.max()))


def with_rounding_errors(calls: Sequence[Call], runs: Sequence[Sequence[Call]]) -> list[Call]:
    return [
        dataclasses.replace(
            call,
            outputs=[
                with_rounding_error(output, [run[number].outputs[index] for run in runs])
                for index, output in enumerate(call.outputs)
            ],
        )
        for number, call in enumerate(calls)
    ]
