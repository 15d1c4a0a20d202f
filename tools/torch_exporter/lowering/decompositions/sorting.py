"""Sorting, and the order statistics and searches that build on it."""

from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.decompositions.registry import (
    along,
    aten,
    bits_of,
    decomposes,
    shifted,
)


def starts_run(ordered: Tensor, axis: int, *, equal_nan: bool = False) -> Tensor:
    """Returns whether each element is the first, or differs from the one before it."""
    before = shifted(ordered, axis, 1)
    is_same = (
        (ordered == before) | (ordered.isnan() & before.isnan()) if equal_nan else ordered == before
    )
    return ~is_same | along(torch.arange(ordered.shape[axis]) == 0, axis, ordered.dim())


@decomposes(aten.sort.default, aten.sort.stable)
def _sort(x: Tensor, dim: int = -1, descending: bool = False, **_stable: Any) -> Any:
    """Sorts with topk, and then puts equal values in the order of their positions."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    length = x.shape[dim]
    values, positions = (x.byte() if x.dtype is torch.bool else x).topk(length, dim, descending)
    keys = starts_run(values, dim, equal_nan=True).long().cumsum(dim) * length + positions
    positions = positions.gather(dim, keys.topk(length, dim, largest=False).indices)
    return x.gather(dim, positions), positions


def _ranked(x: Tensor, dim: int, keepdim: bool, rank_of: Any) -> tuple[Tensor, Tensor]:
    """Returns the value and position of the element that `rank_of` picks from each sorted row."""
    if not x.dim():
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    values, positions = x.sort(stable=True, dim=dim)
    ranks = rank_of(values)
    value, position = values.gather(dim, ranks), positions.gather(dim, ranks)
    return (value, position) if keepdim else (value.squeeze(dim), position.squeeze(dim))


def _count_numbers(x: Tensor, dim: int) -> Tensor:
    return (x == x).sum(dim, keepdim=True)


@decomposes(aten.kthvalue.default)
def _kthvalue(x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    return _ranked(x, dim, keepdim, lambda row: torch.full_like(_count_numbers(row, dim), k - 1))


@decomposes(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    def rank_of(row: Tensor) -> Tensor:
        count = _count_numbers(row, dim)  # NaN sorts last, and is the median if there is one.
        return torch.where(count < row.shape[dim], count, (count - 1) // 2)

    return _ranked(x, dim, keepdim, rank_of)


@decomposes(aten.nanmedian.dim)
def _nanmedian(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return _ranked(x, dim, keepdim, lambda row: (_count_numbers(row, dim) - 1).clamp(min=0) // 2)


@decomposes(aten.median.default)
def _median_of_all(x: Tensor) -> Any:
    return _median(x.reshape(-1), 0)[0]


@decomposes(aten.nanmedian.default)
def _nanmedian_of_all(x: Tensor) -> Any:
    return _nanmedian(x.reshape(-1), 0)[0]


@decomposes(aten.mode.default)
def _mode(x: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    def end_of_longest_run(row: Tensor) -> Tensor:
        positions = along(torch.arange(row.shape[dim]), dim, row.dim())
        starts = torch.where(starts_run(row, dim), positions, 0).cummax(dim).values
        return (positions - starts).argmax(dim, keepdim=True)

    return _ranked(x, dim, keepdim, end_of_longest_run)


@decomposes(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def _searchsorted(
    ordered: Tensor,
    values: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Runs a binary search for all values at once."""
    dtype, length = torch.result_type(ordered, values), ordered.shape[-1]
    values = values.to(dtype) if isinstance(values, Tensor) else torch.full((), values, dtype=dtype)
    ordered = (ordered if sorter is None else ordered.gather(-1, sorter)).to(dtype)
    # A search that has ended at the very end still reads an element.
    ordered = torch.cat([ordered, ordered.new_zeros(*ordered.shape[:-1], 1)], -1)
    rows = values.reshape(-1) if ordered.dim() == 1 else values
    low, high = (torch.full_like(rows, each, dtype=torch.int64) for each in (0, length))
    for _ in range(bits_of(length)):
        middle = (low + high).div(2, rounding_mode="trunc")
        found = ordered.gather(-1, middle)
        is_later = ~(found > rows if right or side == "right" else found >= rows) & (low < high)
        low, high = torch.where(is_later, middle + 1, low), torch.where(is_later, high, middle)
    return low.reshape(values.shape).to(torch.int32 if out_int32 else torch.int64)


@decomposes(aten.bucketize.Tensor, aten.bucketize.Scalar)
def _bucketize(values: Any, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(boundaries, values, **options)


@decomposes(aten.combinations.default)
def _combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Any:
    if not isinstance(x.shape[0], int) or not r:
        return NotImplemented
    with constant_folding():
        positions = torch.combinations(torch.arange(x.shape[0]), r, with_replacement)
    return x[positions]


@decomposes(aten.histc.default)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    x = x.reshape(-1)
    low, high = (x.new_full((), min), x.new_full((), max)) if min != max else (x.amin(), x.amax())
    low, high = low - (low == high).to(x.dtype), high + (low == high).to(x.dtype)
    is_inside = (x >= low) & (x <= high)
    places = torch.where(is_inside, (x - low) * bins / (high - low), 0).long().clamp(max=bins - 1)
    counts = torch.zeros(bins, dtype=torch.int64).scatter_add(0, places, is_inside.long())
    return counts.to(x.dtype)
