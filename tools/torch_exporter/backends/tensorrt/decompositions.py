"""Replaces the decompositions of torch_tensorrt that change a result or specialize a dim."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import (
    free_symbols,
    free_unbacked_symbols,
    statically_known_true,
)

from torch_exporter.lowering import complex_numbers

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


def _slice_scatter(
    x: torch.Tensor,
    part: torch.Tensor,
    dim: int = 0,
    start: Any = 0,
    end: Any = None,
    step: int = 1,
) -> Any:
    """Concatenates along a dynamic axis, which torch_tensorrt's converter refuses."""
    sizes = [each for each in (x.shape[dim], start, end) if each is not None]
    if step != 1 or not free_symbols(sizes) or free_unbacked_symbols(sizes):
        return NotImplemented
    before = aten.slice(x, dim, 0, 0 if start is None else start)
    after = aten.slice(x, dim, before.shape[dim] + part.shape[dim])
    pieces = (before, part.to(x.dtype), after)
    return torch.cat([y for y in pieces if not statically_known_true(y.shape[dim] == 0)], dim)


def _repeat(x: torch.Tensor, counts: Sequence[Any]) -> Any:
    """Takes dynamic counts, as in `token.repeat(batch, 1, 1)`, on which the converter fails."""
    if not free_symbols(counts):
        return NotImplemented
    x = x[(None,) * (len(counts) - x.dim())]
    for axis, count in enumerate(counts):
        if not statically_known_true(count == 1):
            tiled = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:])
            x = tiled.flatten(axis, axis + 1)
    return x.contiguous()


def _batch_norm(x: torch.Tensor, *rest: Any) -> Any:
    """Adds the fourth axis itself, which the converter can do only with one dynamic axis."""
    if x.dim() != 3 or not free_symbols(x.shape):
        return NotImplemented
    result, *statistics = aten._native_batch_norm_legit_no_training(x.unsqueeze(3), *rest)
    return result.squeeze(3), *statistics


def _copy(x: torch.Tensor, source: torch.Tensor, _non_blocking: bool = False) -> torch.Tensor:
    """Broadcasts the source, which the converter does not."""
    return source.to(x.dtype).expand(x.shape).clone()


def _attention(decomposed: Any, *args: Any, **kwargs: Any) -> Any:
    """Gives zeros for a query that sees no key, as PyTorch does. The plain softmax gives NaN."""
    result, mask = decomposed(*args, **kwargs), args[3] if args[3:] else kwargs.get("attn_mask")
    if mask is None:
        return result
    is_seen = mask if mask.dtype is torch.bool else mask != -math.inf
    return torch.where(is_seen.any(-1, keepdim=True), result, 0)


def _variance(x: torch.Tensor, dims: Sequence[int] | None, correction: Any = 1) -> torch.Tensor:
    dims = list(dims or range(x.dim()))
    count = math.prod(x.shape[dim] for dim in dims)
    degrees_of_freedom: Any = count - (1 if correction is None else correction)
    deviation = x - x.mean(dims, keepdim=True)
    if (correction or 0) > 1:
        degrees_of_freedom = torch.sym_max(degrees_of_freedom, 0)
    result: torch.Tensor = (deviation * deviation).sum(dims) / degrees_of_freedom
    return result


def _empty(shape: Sequence[Any], _layout: Any, *, dtype: Any = None, **_: Any) -> torch.Tensor:
    """Keeps the dtype, which torch_tensorrt's version drops."""
    return torch.zeros(shape, dtype=dtype)


def with_fixes(table: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    def scatter_add(x: torch.Tensor, dim: int, index: torch.Tensor, values: torch.Tensor) -> Any:
        """torch_tensorrt's version loops over an axis, so with dynamic sizes it stays in torch."""
        is_fixed = all(isinstance(size, int) for size in (*x.shape, *index.shape))
        if is_fixed and index.shape == values.shape:
            return table[aten.scatter_add.default](x, dim, index, values)
        return NotImplemented

    ours: dict[Any, Callable[..., Any]] = {
        aten._native_batch_norm_legit_no_training.default: _batch_norm,
        aten.copy.default: _copy,
        aten.empty_strided.default: _empty,
        aten.repeat.default: _repeat,
        aten.scatter_add.default: scatter_add,
        aten._log_softmax.default: _log_softmax,
        aten.select_scatter.default: _select_scatter,
        aten.slice_scatter.default: _slice_scatter,
        torch.ops.prims.var.default: _variance,
    }
    if attention := table.get(aten.scaled_dot_product_attention.default):
        ours[aten.scaled_dot_product_attention.default] = functools.partial(_attention, attention)
    # The decomposition of scatter_reduce mixes in zeros. Without it, the operator stays in torch.
    kept = (aten.scatter_reduce.two, *complex_numbers.KEPT_WHOLE)
    return {key: x for key, x in {**table, **ours}.items() if key not in kept}
