"""Cumulative and scatter reductions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering.decompositions.registry import (
    along,
    aten,
    bits_of,
    decomposes,
    require,
    shifted,
)

_Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]
_REDUCTIONS: dict[str, Any] = {"amax": torch.maximum, "amin": torch.minimum, "prod": torch.mul}


def _prefix_scan(combine: _Combine, tensors: Sequence[Tensor], dim: int) -> list[Tensor]:
    """Combines each element with all before it, doubling the reach in each step (Hillis-Steele)."""
    if not (rank := tensors[0].dim()):
        return [each.clone() for each in tensors]
    length = tensors[0].shape[dim]
    for distance in (2**step for step in range(max(bits_of(length - 1), 1))):
        reaches = along(torch.arange(length) >= distance, dim, rank)
        combined = combine([shifted(each, dim, distance) for each in tensors], tensors)
        tensors = [torch.where(reaches, *pair) for pair in zip(combined, tensors, strict=True)]
    return list(tensors)


def _running_extreme(replaces: Any, x: Tensor, dim: int) -> tuple[Tensor, ...]:
    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        is_later = replaces(later[0], earlier[0]) | later[0].isnan()
        return [torch.where(is_later, *pair) for pair in zip(later, earlier, strict=True)]

    positions = along(torch.arange(x.shape[dim]), dim, x.dim()) if x.dim() else 0
    return tuple(
        _prefix_scan(combine, [x, torch.zeros_like(x, dtype=torch.int64) + positions], dim)
    )


decomposes(aten.cummax.default)(functools.partial(_running_extreme, torch.ge))
decomposes(aten.cummin.default)(functools.partial(_running_extreme, torch.le))


@decomposes(aten.cumprod.default)
def _cumprod(x: Tensor, dim: int, *, dtype: Any = None) -> Any:
    if x.is_complex():
        return NotImplemented
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    wide = x.double() if x.is_floating_point() else x  # PyTorch also multiplies in float64.
    return _prefix_scan(lambda a, b: [a[0] * b[0]], [wide], dim)[0].to(x.dtype)


@decomposes(aten.logcumsumexp.default)
def _logcumsumexp(x: Tensor, dim: int) -> Any:
    if x.is_complex():
        return NotImplemented
    (result,) = _prefix_scan(lambda a, b: [torch.logaddexp(a[0], b[0])], [x.double()], dim)
    return result.to(x.dtype)


def scatter_mean(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Does what scatter_reduce does, if `reduce` is "mean"."""
    if reduce != "mean":
        return NotImplemented
    total = x.scatter_reduce(dim, index, source, "sum", include_self=include_self)
    count = torch.full_like(x, include_self, dtype=torch.int64)
    count = count.scatter_add(dim, index, torch.ones_like(index, dtype=torch.int64)).clamp(min=1)
    return total.div(count, rounding_mode=None if x.is_floating_point() else "floor").to(x.dtype)


@decomposes(aten.scatter_reduce.two)
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    """Sorts the updates by destination, reduces each run, and scatters so that its end wins."""
    if not x.dim() or not index.dim():
        row, index, source = (torch.atleast_1d(each) for each in (x, index, source))
        whole = _scatter_reduce(row, 0, index, source, reduce, include_self=include_self)
        return whole.reshape(x.shape)
    index, source = index.long(), source[tuple(map(slice, index.shape))]
    if reduce == "sum":
        return (x if include_self else x.scatter(dim, index, 0)).scatter_add(dim, index, source)

    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        both = _REDUCTIONS[reduce](earlier[1], later[1])
        return [later[0], torch.where(earlier[0] == later[0], both, later[1])]

    index, order = index.sort(stable=True, dim=dim)
    _, reduced = _prefix_scan(combine, [index, source.gather(dim, order)], dim)
    reduced = _REDUCTIONS[reduce](x.gather(dim, index), reduced) if include_self else reduced
    return x.scatter(dim, index, reduced)


@decomposes(aten.index_reduce.default)
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: Any
) -> Tensor:
    rows, source = torch.atleast_1d(x), torch.atleast_1d(source)
    index = along(index.reshape(-1).long(), dim, source.dim()).expand(source.shape)
    scatter = scatter_mean if reduce == "mean" else torch.scatter_reduce
    return scatter(rows, dim, index, source, reduce, **options).reshape(x.shape)


@decomposes(aten.put.default)
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return (
        x.reshape(-1).index_put((index.reshape(-1),), source.reshape(-1), accumulate).view(x.shape)
    )


def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _scale_gradient: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Reduces each bag's rows by a sum, a mean or a maximum, for `mode` 0, 1 or 2."""
    reduce, count = ("sum", "mean", "amax")[mode], offsets.shape[0] - include_last_offset
    offsets, is_first = offsets.long(), torch.arange(offsets.shape[0]) == 0
    is_ordered = torch.where(is_first, offsets == 0, offsets >= shifted(offsets, 0, 1))
    require(
        is_ordered & (offsets <= indices.shape[0]),
        "offsets must rise from 0 to at most the number of indices",
    )
    # Rows that belong to no bag go to one more, which is dropped.
    bags = torch.searchsorted(offsets, torch.arange(indices.shape[0]), right=True) - 1
    if padding_idx is not None:
        bags = torch.where(indices == padding_idx % table.shape[0], count, bags)
    rows = torch.embedding(table, indices).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if weights is None else rows * weights[:, None]
    result = rows.new_zeros(count + 1, table.shape[1])
    if reduce == "amax":
        # The kernel keeps a NaN only if it is in the bag's first row.
        steps = torch.arange(indices.shape[0])
        firsts = bags.new_zeros(count + 1).scatter_reduce(
            0, bags, steps, "amin", include_self=False
        )
        rows = torch.where(rows.isnan() & (steps != firsts[bags])[:, None], -torch.inf, rows)
        result = result.scatter_reduce(
            0, bags[:, None].expand(rows.shape), rows, reduce, include_self=False
        )
    else:
        result = result.index_put((bags,), rows, accumulate=True)
    if reduce == "mean":
        sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))
        result = result / sizes.clamp(min=1)[:, None]
    return result[:-1].to(table.dtype)
