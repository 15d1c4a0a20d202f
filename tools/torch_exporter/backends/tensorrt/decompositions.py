"""Mends those of torch_tensorrt's rewrites that change a result, or that fix a dim's size."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

aten = torch.ops.aten
Table = dict[Any, Callable[..., Any]]


def _log_softmax(x: torch.Tensor, dim: int, half_to_float: bool) -> torch.Tensor:
    """Its own takes the logarithm of a softmax, which may have rounded to 0."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _select_scatter(x: torch.Tensor, part: torch.Tensor, dim: int, index: int) -> torch.Tensor:
    """Its own writes nothing at -1."""
    length = x.shape[dim]
    is_chosen = torch.arange(length) == (index + length if index < 0 else index)
    inner_axes = x.dim() - 1 - dim % x.dim()
    return torch.where(is_chosen.view(-1, *[1] * inner_axes), part.to(x.dtype).unsqueeze(dim), x)


def _variance(x: torch.Tensor, dims: Sequence[int] | None, correction: Any = 1) -> torch.Tensor:
    dims = list(dims or range(x.dim()))
    count = math.prod(x.shape[dim] for dim in dims)
    freedom: Any = count - (1 if correction is None else correction)
    deviation = x - x.mean(dims, keepdim=True)
    if (correction or 0) > 1:
        freedom = torch.sym_max(freedom, 0)
    result: torch.Tensor = (deviation * deviation).sum(dims) / freedom
    return result


def mended(table: Mapping[Any, Callable[..., Any]]) -> Table:
    ours: Table = {
        aten._log_softmax.default: _log_softmax,
        aten.select_scatter.default: _select_scatter,
        torch.ops.prims.var.default: _variance,
    }
    # This one mixes zeros into a maximum or a product. The operator then stays in torch.
    return {key: x for key, x in {**table, **ours}.items() if key is not aten.scatter_reduce.two}
