"""Makes a bad index harmless on a GPU, and reports it in one more result.

torch's CUDA kernels meet a bad index with an assertion, after which the process cannot use the GPU.
TensorRT reads a wrong row. So each index that is out of range is replaced by 0, and the method also
returns whether there was one.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torch_exporter.capture.graph import MethodGraph
from torch_exporter.lowering.rewriting import Rewriting

aten = torch.ops.aten
# Takes indices and the half-open range that they must lie in. Returns indices that are safe to use.
_Check = Callable[..., torch.Tensor]
_MASKS = (torch.bool, torch.uint8)


def are_needed(method: MethodGraph) -> bool:
    modules = method.program.graph_module.modules()
    return any(_rule_for(node) for module in modules for node in module.graph.nodes)


def interpreter_for(method: MethodGraph, base: type[Rewriting]) -> type[Rewriting]:
    """Returns an interpreter that adds the result, if the method takes any indices."""

    class CheckingIndices(base):  # type: ignore[misc,valid-type]
        _has_bad_index: torch.Tensor | None = None

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if rule := _rule_for(self._node):
                args = rule(self._checked, *args)
            results = super().call_function(target, args, kwargs)
            if target is torch.ops.higher_order.cond:
                *results, of_branch = results
                self._note(of_branch)
            return results

        def output(self, target: Any, args: Any, kwargs: Any) -> Any:
            found = self._has_bad_index
            return [*args[0], torch.zeros((), dtype=torch.bool) if found is None else found]

        def _checked(self, index: Any, start: Any, stop: Any, ignored: Any = None) -> torch.Tensor:
            is_bad = (index < start) | (index >= stop)
            if ignored is not None:
                is_bad = is_bad & (index != ignored)
            self._note(is_bad.reshape(-1).any(0))
            return torch.where(is_bad, 0, index)

        def _note(self, is_bad: torch.Tensor) -> None:
            earlier = self._has_bad_index
            self._has_bad_index = is_bad if earlier is None else earlier | is_bad

    return CheckingIndices if are_needed(method) else base


def _rule_for(node: Any) -> Callable[..., Any] | None:
    """A rule takes a check and the operator's arguments, and returns the checked arguments."""
    rule = _RULES.get(getattr(node.target, "overloadpacket", None))
    values = (each.meta["val"] for each in node.all_input_nodes) if rule else ()
    has_indices = any(getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in values)
    return rule if has_indices or rule is _masked_scatter else None


def _length(x: torch.Tensor, dim: int) -> Any:
    return x.shape[dim] if x.dim() else 1


def _along_axis(check: _Check, x: torch.Tensor, dim: int, index: Any, *rest: Any) -> Any:
    return x, dim, check(index, 0, _length(x, dim)), *rest


def _from_either_end(check: _Check, x: torch.Tensor, dim: int, index: Any, *rest: Any) -> Any:
    return x, dim, check(index, -_length(x, dim), _length(x, dim)), *rest


def _flat(check: _Check, x: torch.Tensor, index: Any, *rest: Any) -> Any:
    return x, check(index, -x.numel(), x.numel()), *rest


def _take_along_dim(check: _Check, x: torch.Tensor, index: Any, dim: int | None = None) -> Any:
    if dim is None:
        return x, check(index, 0, x.numel())
    return x, index % _length(x, dim), dim  # PyTorch wraps these around.


def _subscripts(check: _Check, x: torch.Tensor, indices: Any, *rest: Any) -> Any:
    checked, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        is_list = index is not None and not is_mask
        checked.append(check(index, -x.shape[axis], x.shape[axis]) if is_list else index)
        axis += index.dim() if is_mask else 1
    return x, checked, *rest


def _embedding(check: _Check, table: torch.Tensor, index: Any, *rest: Any) -> Any:
    return table, check(index, 0, table.shape[0]), *rest


def _embedding_bag(check: _Check, table: torch.Tensor, index: Any, offsets: Any, *rest: Any) -> Any:
    """The offsets must start at 0, never fall, and stay within the indices."""
    positions = torch.arange(offsets.shape[0])
    earlier = offsets.index_select(0, (positions - 1).clamp(min=0))
    checked = check(offsets, earlier.clamp(min=0), (positions > 0) * index.shape[0] + 1)
    is_valid = ~(checked != offsets).any(0)
    return *_embedding(check, table, index), torch.where(is_valid, offsets, 0), *rest


def _masked_scatter(check: _Check, x: torch.Tensor, mask: Any, source: torch.Tensor) -> Any:
    """The source needs an element for each that the mask selects."""
    count = mask.expand(torch.broadcast_shapes(x.shape, mask.shape)).sum()
    return x, mask & (check(count, 0, source.numel() + 1) == count), source


def _one_hot(check: _Check, labels: Any, classes: Any = -1) -> Any:
    is_counted = isinstance(classes, int) and classes < 0
    return check(labels, 0, torch.iinfo(labels.dtype).max if is_counted else classes), classes


def _class_labels(check: _Check, scores: torch.Tensor, labels: Any, *rest: Any) -> Any:
    ignore_index = rest[2] if len(rest) > 2 else -100
    return scores, check(labels, 0, scores.shape[min(scores.dim() - 1, 1)], ignore_index), *rest


def _unpooling(check: _Check, x: torch.Tensor, index: Any, sides: Any, *rest: Any) -> Any:
    return x, check(index, 0, math.prod(sides)), sides, *rest


_RULES: dict[Any, Callable[..., Any]] = {
    getattr(aten, name): rule
    for rule, names in (
        (_along_axis, "gather index_add index_copy index_reduce index_select"),
        (_along_axis, "scatter scatter_add scatter_reduce"),
        (_from_either_end, "index_fill"),
        (_flat, "put take"),
        (_take_along_dim, "take_along_dim"),
        (_subscripts, "index index_put"),
        (_embedding, "embedding"),
        (_embedding_bag, "embedding_bag _embedding_bag _embedding_bag_forward_only"),
        (_masked_scatter, "masked_scatter"),
        (_one_hot, "one_hot"),
        (_class_labels, "cross_entropy_loss nll_loss nll_loss2d nll_loss_nd nll_loss_forward"),
        (_unpooling, "max_unpool2d max_unpool3d"),
    )
    for name in names.split()
}
