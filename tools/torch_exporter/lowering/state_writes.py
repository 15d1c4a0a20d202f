"""Finds the writes to a part of the state, so that a back end can make them in place.

The captured graph is pure. `self.cache[layer, :, position] = keys` appears in it as three steps:
take the view `cache[layer]`, copy that with the keys put in, and copy the cache with the view put
back. `find_writes` recovers the one write, and `as_row_scatters` expresses it in a form that needs
no copy.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from torch_exporter.capture.graph import Graph, MethodGraph, named_arguments

_aten = torch.ops.aten
View = tuple[Any, tuple[Any, ...]]  # A view operator, and its arguments after the tensor.
PutRows = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, bool], torch.Tensor]

# Each of these operators puts a part back where the view operator took it from.
_VIEW_OF = {
    _aten.diagonal_scatter.default: _aten.diagonal.default,
    _aten.select_scatter.default: _aten.select.int,
    _aten.slice_scatter.default: _aten.slice.Tensor,
}
_RESHAPES = (
    _aten._unsafe_view.default,
    _aten.alias.default,
    _aten.detach.default,
    _aten.squeeze.dim,
    _aten.squeeze.dims,
    _aten.unsqueeze.default,
    _aten.view.default,
)
_PERMUTATIONS = (_aten.permute.default, _aten.t.default, _aten.transpose.int)


@dataclasses.dataclass(frozen=True)
class Write:
    """`result` is `base`, after `operator(view, *arguments)` has replaced a view of it."""

    result: Node
    base: Node
    views: tuple[View, ...]  # From the base to that view.
    operator: Any  # One of `_AS_INDEX_PUT`. `copy` replaces the whole view.
    arguments: tuple[Any, ...]


def find_writes(method: MethodGraph) -> dict[str, list[Write]]:
    """Returns the writes, in order, of each piece of state that changes only in parts.

    It removes the copy that capture makes of such state if the model assigns it.
    """
    graph, found = method.program.graph, {}
    placeholders = dict(zip(method.reads, graph.find_nodes(op="placeholder"), strict=False))
    results: Any = graph.output_node().args[0]
    for name, result in zip(method.writes, results, strict=False):
        is_assigned = result.target is _aten.clone.default and len(result.users) == 1
        node = result.args[0] if is_assigned else result
        writes: list[Write] = []
        # A plain `copy` replaces the whole state, and so ends the search.
        while (write := _match(node)) and (write.views or write.operator is not _aten.copy.default):
            writes.insert(0, write)
            node = write.base
        if writes and node is placeholders.get(name):
            found[name] = writes
            if is_assigned:
                result.replace_all_uses_with(result.args[0])
                graph.erase_node(result)
    return found


def _match(node: Any) -> Write | None:
    """Returns the write whose result is this node, if there is one."""
    if node.op != "call_function" or not node.args or not isinstance(node.args[0], Node):
        return None
    base, *arguments = node.args
    if node.target in _AS_INDEX_PUT:
        return Write(node, base, (), node.target, tuple(arguments)) if _is_plain(node) else None
    if node.target in _VIEW_OF:
        part, *where = _all_arguments(node)[1:]
        view, inner = (_VIEW_OF[node.target], tuple(where)), _match(part)
        if inner and _is_view(inner.base, base, view):
            return dataclasses.replace(inner, result=node, base=base, views=(view, *inner.views))
        return Write(node, base, (view,), _aten.copy.default, (part,))
    if node.target in (*_RESHAPES, *_PERMUTATIONS) and (inner := _match(base)):
        viewed: Any = inner.base
        if _undoes(node, viewed):
            views = (viewed.target, viewed.args[1:]), *inner.views
            return dataclasses.replace(inner, result=node, base=viewed.args[0], views=views)
    return None


def _all_arguments(node: Node) -> list[Any]:
    return list(named_arguments(node).values())


def _is_plain(node: Node) -> bool:
    """Whether it has no keyword such as `alpha`, and indexes an axis by integers, not by a mask."""
    indices: Any = node.args[1] if node.target is _aten.index_put.default else ()
    dtypes = {each.meta["val"].dtype for each in indices if each}
    has_axes = node.meta["val"].dim() > 0 or node.target is _aten.copy.default
    return has_axes and not node.kwargs and dtypes.isdisjoint([torch.bool, torch.uint8])


def _is_view(node: Any, base: Any, view: View) -> bool:
    """Whether the node is that view of the base.

    If the base is itself a view, such as `cache[0]`, the node may use another node for `cache[0]`.
    """
    if node.target is not view[0]:
        return False
    source, *arguments = _all_arguments(node)
    if _sizes(arguments) != _sizes(view[1]):
        return False
    if source is base or base.target not in (*_VIEW_OF.values(), *_RESHAPES, *_PERMUTATIONS):
        return source is base
    return _is_view(source, base.args[0], (base.target, tuple(_all_arguments(base)[1:])))


def _sizes(arguments: Sequence[Any]) -> str:
    """Returns the arguments as text, with each symbolic size as its expression."""
    return str(torch.fx.map_arg(list(arguments), lambda node: node.meta["val"]))


def _undoes(node: Any, view: Any) -> bool:
    """Whether the node's operator takes the view's result back to the view's source."""
    if node.target in _RESHAPES and view.target in _RESHAPES:
        return str(node.meta["val"].shape) == str(view.args[0].meta["val"].shape)
    if node.target in _PERMUTATIONS and view.target in _PERMUTATIONS:
        probe = torch.empty(list(range(2, node.meta["val"].dim() + 2)), device="meta")
        there_and_back = node.target(view.target(probe, *view.args[1:]), *node.args[1:])
        return bool(there_and_back.shape == probe.shape)
    return False


@dataclasses.dataclass(frozen=True)
class _IndexPut:
    indices: Sequence[torch.Tensor | None]
    values: Any
    accumulate: bool = False
    from_end: bool = True  # Whether a negative index counts from the end, or is out of range.


def _along(view: torch.Tensor, dim: int, index: Any, values: Any, **fields: bool) -> _IndexPut:
    indices = [*[None] * (dim % view.dim()), index.reshape(-1)]
    return _IndexPut(indices, values, **{"from_end": False, **fields})


def _scatter(view: torch.Tensor, dim: int, index: Any, values: Any, **fields: bool) -> _IndexPut:
    indices = [
        torch.arange(length, device=view.device).view(-1, *[1] * (index.dim() - axis - 1))
        for axis, length in enumerate(index.shape)
    ]
    indices[dim] = index
    if isinstance(values, torch.Tensor):
        values = values[tuple(slice(length) for length in index.shape)]
    return _IndexPut(indices, values, from_end=False, **fields)


_AS_INDEX_PUT: dict[Any, Callable[..., _IndexPut]] = {
    _aten.copy.default: lambda _, values, non_blocking=False: _IndexPut([], values),
    _aten.index_add.default: functools.partial(_along, accumulate=True),
    _aten.index_copy.default: _along,
    _aten.index_fill.int_Scalar: functools.partial(_along, from_end=True),
    _aten.index_fill.int_Tensor: functools.partial(_along, from_end=True),
    _aten.index_put.default: lambda _, *arguments: _IndexPut(*arguments),
    _aten.scatter.src: _scatter,
    _aten.scatter.value: _scatter,
    _aten.scatter_add.default: functools.partial(_scatter, accumulate=True),
}


def put_rows(
    base: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """Returns the base, with `values` put in those rows of its view as a matrix of their width."""
    table = base.view(-1, values.shape[1])
    return table.index_put([rows], values, accumulate).view(base.shape)


def as_row_scatters(
    graph: Graph, put_rows: PutRows = put_rows, *, always: bool = False
) -> set[tuple[str, str]]:
    """Replaces each write through a view with `scatter_rows`, which the back end then traces.

    A back end may give the form of `put_rows` that it can make in place. If it can make no other,
    `always` replaces a scatter straight into the state too. Returns each pair of a method and its
    state whose writes were all replaced.
    """
    replaced = set()
    for method_name, method in graph.methods.items():
        found = find_writes(method)
        chosen = [
            x for each in found.values() for x in each if (x.views or always) and _has_rows(x)
        ]
        replaced |= {(method_name, name) for name in found if all(x in chosen for x in found[name])}
        # Going backwards, nothing that a write refers to has been replaced yet.
        for write in sorted(chosen, key=lambda each: each.result, reverse=True):
            arguments = write.base, write.views, write.operator, write.arguments, put_rows
            with method.program.graph.inserting_before(write.result):
                node = method.program.graph.call_function(scatter_rows, arguments)
            node.meta = dict(write.result.meta)
            write.result.replace_all_uses_with(node)
            erase_if_unused(write.result)
    return replaced


def _has_rows(write: Write) -> bool:
    """Whether the state is row-major, and the view's place in it does not depend on a dim."""
    view = write.base.meta["val"]
    if not view.is_contiguous() or view.dim() == 0 or view.numel() == 0:
        return False
    for operator, arguments in write.views:
        view = operator(view, *torch.fx.map_arg(arguments, lambda node: node.meta["val"]))
    return all(isinstance(each, int) for each in (*view.stride(), view.storage_offset()))


def erase_if_unused(node: Node) -> None:
    """Erases the node if nothing uses it, and then any operand that only it used."""
    if node.op == "call_function" and not node.users and not node._erased:
        operands = node.all_input_nodes
        node.graph.erase_node(node)
        for operand in operands:
            erase_if_unused(operand)


def scatter_rows(
    base: torch.Tensor, views: Sequence[View], operator: Any, arguments: Any, put_rows: PutRows
) -> Any:
    """Returns the result of a Write, as one call of `put_rows`.

    A row is the longest run of elements that the write keeps together. For a cache of shape
    (2, 4, 6, 8), `cache[1, :, at]` has rows of width 8, which are numbered `24 + 6 * head + at`.
    """
    view = base = base.contiguous()
    for view_operator, view_arguments in views:
        view = view_operator(view, *view_arguments)
    put = _AS_INDEX_PUT[operator](view, *arguments)
    shape, strides, offset = list(view.shape), list(view.stride()), view.storage_offset()
    row_shape: list[int] = []
    width = 1
    # A trailing axis joins the row if it is contiguous, and each run of it starts a whole row.
    while len(shape) > len(put.indices) and isinstance(shape[-1], int) and shape[-1]:
        wider, distances = width * shape[-1], (offset, base.numel(), *strides[:-1])
        if (shape[-1] > 1 and strides[-1] != width) or any(each % wider for each in distances):
            break
        row_shape.insert(0, shape.pop())
        strides.pop()
        width = wider

    count = base.numel() // width
    rows = _row_numbers(put, shape, [each // width for each in strides], count, base.device)
    rows = rows + offset // width
    values = put.values
    if not isinstance(values, torch.Tensor):
        values = torch.full((), values, dtype=base.dtype, device=base.device)
    values = values.reshape(values.shape[max(values.dim() - rows.dim() - len(row_shape), 0) :])
    values = values.to(base.dtype).expand([*rows.shape, *row_shape]).reshape(rows.numel(), width)
    return put_rows(base, rows.reshape(-1), values, put.accumulate)


def _row_numbers(
    put: _IndexPut, shape: Sequence[Any], strides: Sequence[int], count: int, device: Any
) -> torch.Tensor:
    """Returns the row of each element that the indices select, in the shape that they give it.

    An index that is out of range on its own axis gives a row past the last, so it is still refused.
    """
    indexed = [axis for axis, index in enumerate(put.indices) if index is not None]
    parts = [
        torch.arange(length, device=device) * strides[axis]
        for axis, length in enumerate(shape)
        if axis not in indexed
    ]
    offsets = []
    for axis, index in enumerate(put.indices):
        if index is not None:
            at = index.long()
            at = torch.where(at < 0, at + shape[axis], at) if put.from_end else at
            offsets.append(torch.where((at >= 0) & (at < shape[axis]), at * strides[axis], count))
    if offsets:
        # As in NumPy, the indices' axes come first unless the indexed axes are adjacent.
        are_adjacent = indexed[-1] - indexed[0] + 1 == len(indexed)
        parts.insert(indexed[0] if are_adjacent else 0, functools.reduce(torch.add, offsets))
    parts = parts or [torch.zeros((), dtype=torch.int64, device=device)]
    return functools.reduce(lambda a, b: a.reshape([*a.shape, *[1] * b.dim()]) + b, parts)
