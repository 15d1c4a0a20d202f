"""Makes a method use the caller's memory for state that it only reads, or writes rows of.

By default ExecuTorch copies each input into its planned memory, and `index_put` copies it again.
This changes the graph just before memory is planned, when views no longer copy. `_ViewSpec` is
private, but it is how ExecuTorch ties a view to its base.
"""

from collections.abc import Sequence
from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.replace_view_copy_with_view_pass import _ViewSpec
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_exporter.lowering import state_writes

_aten = torch.ops.aten


def put_rows(
    base: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """Does what `state_writes.put_rows` does, but without `accumulate`, which the kernel lacks.

    To add, it gathers the rows and sums the values for equal rows there. That compares each pair of
    rows, so it is done only if that takes less than a copy of the base.
    """
    if accumulate and statically_known_true(rows.numel() ** 2 <= base.numel()):
        # The extra column keeps the reduction from being empty.
        is_same = rows[:, None] == torch.cat([rows, rows.new_full([1], -1)])
        first, old = is_same.int().argmax(1), base.view(-1, values.shape[1])[rows]
        values, accumulate = old.index_put([first], values, accumulate=True)[first], False
    return state_writes.put_rows(base, rows, values, accumulate)


class PlanWithStateInPlace(MemoryPlanningPass):  # type: ignore[misc]
    """Plans the memory of a method whose first inputs and last outputs are its state."""

    def __init__(self, is_scattered: Sequence[bool]) -> None:
        """`is_scattered` says of each piece of state whether `put_rows` made all writes to it."""
        super().__init__()
        self._is_scattered = is_scattered
        self.writes_in_place = False

    def run(self, module: torch.fx.GraphModule, graph_signature: Any) -> Any:
        graph, borrowed = module.graph, []
        inputs = [
            x for x in graph.find_nodes(op="placeholder") if x.name in graph_signature.user_inputs
        ]
        for index, state in enumerate(inputs[: len(self._is_scattered)]):
            new: Any = graph.output_node().args[0][index - len(self._is_scattered)]  # type: ignore[index]
            scatters = _scatters(state, new)
            if scatters is None or (scatters and not self._is_scattered[index]):
                continue
            if state.meta["val"].is_contiguous():
                self.writes_in_place |= bool(scatters)
                _borrow(state, scatters, new)
                borrowed.append(state)
        module.recompile()
        result = super().run(module, graph_signature)
        for state in borrowed:
            state.meta["spec"].mem_id = state.meta["spec"].mem_offset = None
        return result


def _base(node: Any) -> Any:
    return _base(node.args[0]) if node.target is memory.view else node


def _scatters(state: Node, new: Any) -> list[Node] | None:
    """Returns the scatters that lead from the state to its new value.

    There are none if it is only read. The result is None if they cannot all be in place.
    """
    scatters: list[Node] = []
    node = _base(new.args[0] if new.target is _aten.view_copy.out else new)
    while node is not state:
        if not _is_row_scatter(node) or _is_read_after(_base(node.args[0]), node):
            return None
        scatters.insert(0, node)
        node = _base(node.args[0])
    return scatters


def _is_row_scatter(node: Any) -> bool:
    """Whether it has the one form that the in-place kernel takes, as `put_rows` makes it."""
    if node.target is not _aten.index_put.out:
        return False
    table, indices, values, *accumulate = node.args
    if any(accumulate) or len(indices) != 1 or _base(values) is _base(table):
        return False
    table, rows, values = (each.meta["spec"] for each in (table, indices[0], values))
    return len(rows.shape) == 1 and list(values.shape) == [*rows.shape, *table.shape[1:]]


def _is_read_after(node: Node, scatter: Node) -> bool:
    return any(
        _is_read_after(user, scatter) if user.target is memory.view else user > scatter
        for user in node.users
    )


def _borrow(state: Node, scatters: list[Node], new: Node) -> None:
    """Makes the scatters write to the state, and makes whatever read their results read that."""
    graph = state.graph
    for scatter in scatters:
        with graph.inserting_before(scatter):
            write = graph.call_function(_aten.index_put_.default, scatter.args)
        write.meta = {**scatter.meta, "spec": scatter.all_input_nodes[0].meta["spec"]}
        _replace_with_view(scatter, state)
    if new.target is _aten.view_copy.out:
        _replace_with_view(new, state)
    # The stock loader points each output without planned memory at a buffer of its own. If that
    # output were the input itself, and not a view of it, the method would not see its state.
    if (output := graph.output_node()) in state.users:
        with graph.inserting_before(output):
            output.replace_input_with(state, _view(state, state))
    output.meta["spec"] = [each.meta["spec"] for each in output.args[0]]  # type: ignore[union-attr]


def _replace_with_view(node: Node, state: Node) -> None:
    for view in [user for user in node.users if user.target is memory.view]:
        view.replace_input_with(node, state)
        view.meta["spec"] = _ViewSpec(state.meta["spec"], view.meta["val"].shape)
    if node.users:
        with node.graph.inserting_before(node):
            node.replace_all_uses_with(_view(state, node))
    allocation: Any = node.kwargs["out"]
    node.graph.erase_node(node)
    node.graph.erase_node(allocation)


def _view(state: Node, like: Node) -> Node:
    shape = like.meta["val"].shape
    view = state.graph.call_function(memory.view, (state, list(shape)))
    view.meta = {"val": like.meta["val"], "spec": _ViewSpec(state.meta["spec"], shape)}
    return view
