"""Makes an out-of-range index harmless on a GPU, and reports it in an extra output.

torch's CUDA kernels assert on a bad index, after which the process cannot use the GPU, and TensorRT
reads a wrong row. So each bad index is replaced by 0, and the method returns a flag.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_exporter.capture.graph import MethodGraph, all_nodes
from torch_exporter.lowering.rewriting import RewritingInterpreter

aten = torch.ops.aten
# Takes indices and the half-open range that they must lie in. Returns indices that are safe to use.
_Check = Callable[..., torch.Tensor]
_WITH_SUBGRAPHS = [getattr(torch.ops.higher_order, x) for x in ("cond", "map_impl", "scan")]
_MASKS = (torch.bool, torch.uint8)


def takes_indices(method: MethodGraph) -> bool:
    return any(map(_checker_for, all_nodes(method.program.graph_module)))


def interpreter_for(
    method: MethodGraph, base: type[RewritingInterpreter]
) -> type[RewritingInterpreter]:
    """Returns `base` extended to add the flag, or unchanged if the method takes no indices."""

    class IndexChecker(base):  # type: ignore[misc,valid-type]
        _has_bad_index: torch.Tensor | None = None

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if checker := _checker_for(self._node):
                args = checker(self._checked, *args)
            if target is torch.ops.higher_order.while_loop:
                return self._while_loop(*args)
            results = super().call_function(target, args, kwargs)
            if target in _WITH_SUBGRAPHS:
                *results, flags = results  # A scan has one for each step.
                self._record(flags.reshape(-1).any(0))
            return results

        def _while_loop(self, test: Any, body: Any, initial: Any, operands: Any) -> Any:
            """Carries the flag too. A bad index ends the loop, and shows after it."""

            def flagged_test(flag: torch.Tensor, *values: Any) -> Any:
                holds, is_bad = test(*values)
                return holds & ~is_bad & ~flag

            def flagged_body(flag: torch.Tensor, *values: Any) -> Any:
                *results, is_bad = body(*values)
                return flag | is_bad, *results

            carried = torch.zeros((), dtype=torch.bool), *initial
            flag, *results = torch.ops.higher_order.while_loop(
                flagged_test, flagged_body, carried, tuple(operands)
            )
            self._record(flag | test(*results, *operands)[1])
            return results

        def output(self, target: Any, args: Any, kwargs: Any) -> Any:
            found = self._has_bad_index
            return [
                *pytree.tree_leaves(args),
                torch.zeros((), dtype=torch.bool) if found is None else found,
            ]

        def _checked(self, index: Any, start: Any, stop: Any, ignored: Any = None) -> torch.Tensor:
            is_bad = (index < start) | (index >= stop)
            if ignored is not None:
                is_bad = is_bad & (index != ignored)
            self._record(is_bad.reshape(-1).any(0))
            return torch.where(is_bad, 0, index)

        def _record(self, is_bad: torch.Tensor) -> None:
            earlier = self._has_bad_index
            self._has_bad_index = is_bad if earlier is None else earlier | is_bad

    return IndexChecker if takes_indices(method) else base


def _checker_for(node: Any) -> Callable[..., Any] | None:
    """Returns the function that bounds-checks the node's arguments, if it takes indices."""
    checker = _CHECKERS.get(getattr(node.target, "overloadpacket", None))
    values = (each.meta["val"] for each in node.all_input_nodes) if checker else ()
    has_indices = any(getattr(x, "dtype", None) in (torch.int32, torch.int64) for x in values)
    return checker if has_indices or checker is _masked_scatter else None


def _length(x: torch.Tensor, dim: int) -> Any:
    return x.shape[dim] if x.dim() else 1


def _along_axis(check: _Check, x: torch.Tensor, dim: int, index: Any, *rest: Any) -> Any:
    return x, dim, check(index, 0, _length(x, dim)), *rest


def _along_axis_or_negative(
    check: _Check, x: torch.Tensor, dim: int, index: Any, *rest: Any
) -> Any:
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
        is_positions = index is not None and not is_mask
        checked.append(check(index, -x.shape[axis], x.shape[axis]) if is_positions else index)
        axis += index.dim() if is_mask else 1
    return x, checked, *rest


def _embedding(check: _Check, table: torch.Tensor, index: Any, *rest: Any) -> Any:
    return table, check(index, 0, table.shape[0]), *rest


def _embedding_bag(check: _Check, table: torch.Tensor, index: Any, offsets: Any, *rest: Any) -> Any:
    """Also checks that the offsets start at 0, never decrease, and stay within the indices."""
    positions = torch.arange(offsets.shape[0])
    earlier = offsets.index_select(0, (positions - 1).clamp(min=0))
    checked = check(offsets, earlier.clamp(min=0), (positions > 0) * index.shape[0] + 1)
    is_valid = ~(checked != offsets).any(0)
    return *_embedding(check, table, index), torch.where(is_valid, offsets, 0), *rest


def _masked_scatter(check: _Check, x: torch.Tensor, mask: Any, source: torch.Tensor) -> Any:
    """Checks that the source has an element for each one that the mask selects."""
    count = mask.expand(torch.broadcast_shapes(x.shape, mask.shape)).sum()
    return x, mask & (check(count, 0, source.numel() + 1) == count), source


def _one_hot(check: _Check, labels: Any, classes: Any = -1) -> Any:
    is_inferred = isinstance(classes, int) and classes < 0
    return check(labels, 0, torch.iinfo(labels.dtype).max if is_inferred else classes), classes


def _class_labels(check: _Check, scores: torch.Tensor, labels: Any, *rest: Any) -> Any:
    ignore_index = rest[2] if len(rest) > 2 else -100
    return scores, check(labels, 0, scores.shape[min(scores.dim() - 1, 1)], ignore_index), *rest


def _unpooling(check: _Check, x: torch.Tensor, index: Any, output_size: Any, *rest: Any) -> Any:
    return x, check(index, 0, math.prod(output_size)), output_size, *rest


_CHECKERS: dict[Any, Callable[..., Any]] = {
    getattr(aten, name): checker
    for checker, names in (
        (_along_axis, "gather index_add index_copy index_reduce index_select"),
        (_along_axis, "scatter scatter_add scatter_reduce"),
        (_along_axis_or_negative, "index_fill"),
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
