"""Writes each operator whose size depends on values in terms of `nonzero` and `item`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering.decompositions.cumulative import embedding_bag, scatter_mean
from torch_exporter.lowering.decompositions.registry import require
from torch_exporter.lowering.decompositions.sorting import starts_run

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def _has_mask(indices: Sequence[Tensor | None]) -> bool:
    return any(each is not None and each.dtype in _MASKS for each in indices)


def _without_masks(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [
        x
        for each in indices
        for x in (each.nonzero().unbind(1) if each is not None and _has_mask([each]) else [each])
    ]


def _index(_node: Any, x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return aten.index.Tensor(x, _without_masks(indices)) if _has_mask(indices) else NotImplemented


def _index_put(
    _node: Any, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False
) -> Any:
    if not _has_mask(indices):
        return NotImplemented
    *skipped, mask = indices
    is_single = all(isinstance(length, int) and length == 1 for length in values.shape)
    if mask is None or any(each is not None for each in skipped) or not is_single:
        return aten.index_put.default(x, _without_masks(indices), values, accumulate)
    values = values.reshape(())
    mask = mask.bool()[(..., *[None] * (x.dim() - len(skipped) - mask.dim()))]
    return torch.where(mask, x + values if accumulate else values.to(x.dtype), x)


def _masked_select(_node: Any, x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero()[:, 0])


def _masked_scatter(_node: Any, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    flat = mask.reshape(-1)
    chosen = torch.cat([x.new_zeros(1), source.reshape(-1)]).index_select(0, flat.cumsum(0) * flat)
    return torch.where(mask, chosen.view(x.shape), x)


def _nonzero_static(_node: Any, x: Tensor, *, size: Any, fill_value: int = -1) -> Tensor:
    found = x.nonzero()
    table = torch.cat([found, found.new_full([1, x.dim()], fill_value)])
    return table.index_select(0, torch.arange(size).clamp(max=found.shape[0]))


def _runs(x: Tensor, dim: int | None, order: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each run of equal slices in that order, the run of each slice, and the counts."""
    shape, axis = x.shape if dim is None else [x.shape[dim]], dim or 0
    x = x.reshape(-1) if dim is None else x
    x = x if order is None else x.index_select(axis, order)
    is_first = starts_run(x, axis).movedim(axis, 0)[..., None].flatten(1).any(1)
    starts, runs = is_first.nonzero()[:, 0], is_first.cumsum(0) - 1
    counts = torch.zeros_like(starts).scatter_add(0, runs, torch.ones_like(runs))
    inverse = runs if order is None else runs.scatter(0, order, runs)
    return x.index_select(axis, starts), inverse.view(shape), counts


def _unique(_node: Any, x: Tensor, *_options: Any) -> Any:
    return _runs(x, None, x.reshape(-1).argsort(stable=True))


def _unique_along(_node: Any, x: Tensor, dim: int, *_options: Any) -> Any:
    rows = x.movedim(dim, 0)[..., None].flatten(1)
    if not isinstance(rows.shape[1], int):
        return NotImplemented
    order = torch.arange(rows.shape[0])
    for column in reversed(range(rows.shape[1])):
        order = order[rows[:, column][order].argsort(stable=True)]
    return _runs(x, dim, order)


def _unique_consecutive(
    _node: Any, x: Tensor, _inverse: bool = False, _counts: bool = False, dim: Any = None
) -> Any:
    return _runs(x, dim, None)


def _size(number: Tensor) -> Any:
    size: Any = number.item()
    torch._check(size >= 0)
    return size


def _repeated_positions(_node: Any, repeats: Tensor, *, output_size: Any = None) -> Tensor:
    require(repeats >= 0, "repeats must not be negative")
    if output_size is not None:
        require(repeats.sum() == output_size, "output_size differs from the sum of the repeats")
    total = _size(repeats.sum()) if output_size is None else output_size
    return torch.searchsorted(repeats.cumsum(0), torch.arange(total), right=True).to(repeats.dtype)


def _repeat_interleave(
    node: Any, x: Tensor, repeats: Tensor, dim: Any = None, **options: Any
) -> Tensor:
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim)
    return x.index_select(
        dim, _repeated_positions(node, repeats.reshape(-1).expand(x.shape[dim]), **options)
    )


def _bincount(_node: Any, x: Tensor, weights: Tensor | None = None, minlength: Any = 0) -> Tensor:
    length = _size(torch.cat([x.long() + 1, torch.full([1], minlength)]).amax())
    if weights is not None and weights.dtype is not torch.float32:
        weights = weights.double()
    terms = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return terms.new_zeros(length).scatter_add(0, x.long(), terms)


def _one_hot(_node: Any, labels: Tensor, classes: Any = -1) -> Tensor:
    is_inferred = isinstance(classes, int) and classes < 0
    classes = _size(labels.amax() + 1) if is_inferred else classes
    require((labels >= 0) & (labels < classes), "an index is out of range")
    return (labels[..., None] == torch.arange(classes)).long()


def _embedding_bag(node: Any, *arguments: Any) -> Any:
    """Returns only the first result. The others serve the backward pass."""
    is_plain = all(user.args[1] == 0 or not user.users for user in node.users)
    return (embedding_bag(*arguments), None, None, None) if is_plain else NotImplemented


REWRITES: dict[Any, Any] = {
    aten._unique2.default: _unique,
    aten.bincount.default: _bincount,
    aten.embedding_bag.default: _embedding_bag,
    aten.embedding_bag.padding_idx: _embedding_bag,
    aten.index.Tensor: _index,
    aten.index_put.default: _index_put,
    aten.masked_scatter.default: _masked_scatter,
    aten.masked_select.default: _masked_select,
    aten.nonzero_static.default: _nonzero_static,
    aten.one_hot.default: _one_hot,
    aten.repeat_interleave.Tensor: _repeated_positions,
    aten.repeat_interleave.self_Tensor: _repeat_interleave,
    aten.scatter_reduce.two: lambda _, *args, **kwargs: scatter_mean(*args, **kwargs),
    aten.unique_consecutive.default: _unique_consecutive,
    aten.unique_dim.default: _unique_along,
}
