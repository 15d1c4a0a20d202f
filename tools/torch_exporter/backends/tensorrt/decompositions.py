"""Replaces the decompositions of torch_tensorrt that change a result or specialize a dim."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

aten = torch.ops.aten


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """Avoids torch_tensorrt's log(softmax(x)), in which the softmax may round to 0."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _select_scatter(x: torch.Tensor, part: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    """Supports negative indices. torch_tensorrt's version writes nothing at -1."""
    length = x.shape[dim]
    is_chosen = torch.arange(length) == (index + length if index < 0 else index)
    inner_axes = x.dim() - 1 - dim % x.dim()
    return torch.where(is_chosen.view(-1, *[1] * inner_axes), part.to(x.dtype).unsqueeze(dim), x)


def _variance(x: torch.Tensor, dims: Sequence[int] | None, correction: Any = 1) -> torch.Tensor:
    dims = list(dims or range(x.dim()))
    count = math.prod(x.shape[dim] for dim in dims)
    degrees_of_freedom: Any = count - (1 if correction is None else correction)
    deviation = x - x.mean(dims, keepdim=True)
    if (correction or 0) > 1:
        degrees_of_freedom = torch.sym_max(degrees_of_freedom, 0)
    result: torch.Tensor = (deviation * deviation).sum(dims) / degrees_of_freedom
    return result


def with_fixes(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    ours: dict[Any, Callable[..., Any]] = {
        aten._log_softmax.default: _log_softmax,
        aten.select_scatter.default: _select_scatter,
        torch.ops.prims.var.default: _variance,
    }
    # The decomposition of scatter_reduce mixes in zeros. Without it, the operator stays in torch.
    return {key: x for key, x in {**table, **ours}.items() if key is not aten.scatter_reduce.two}
