"""Makes a flattened model write to a part of its state in place, instead of copying all of it."""

import operator

import torch
from torch.fx import Node

from torch_exporter.capture.graph import MethodGraph
from torch_exporter.lowering.state_writes import Write, erase_if_unused, find_writes

_aten = torch.ops.aten


def write_in_place(method: MethodGraph) -> list[str]:
    """Rewrites the method's graph, and returns the names of the state that it then mutates."""
    found = find_writes(method)
    writes = sorted((x for each in found.values() for x in each), key=lambda x: x.result)
    # Going backwards, nothing that a write refers to has been replaced yet.
    copies = [_write_into_a_copy(write) for write in reversed(writes)]
    for copy in copies:
        _keep_old_values(copy)
    # Each copy only marked where a new value of the state starts. Now nothing needs the old one.
    for copy in copies:
        copy.target = _aten.alias.default
    return list(found)


def _write_into_a_copy(write: Write) -> Node:
    """Replaces the write's result with a copy of its base that is then mutated, and returns it."""
    graph, name = write.result.graph, write.operator.overloadpacket.__name__
    with graph.inserting_before(write.result):
        view = copy = graph.call_function(_aten.clone.default, (write.base,))
        for view_operator, arguments in write.views:
            view = graph.call_function(view_operator, (view, *arguments))
        in_place = getattr(getattr(_aten, f"{name}_"), write.operator._overloadname)
        graph.call_function(in_place, (view, *write.arguments))
    copy.meta = dict(write.result.meta)
    write.result.replace_all_uses_with(copy)
    erase_if_unused(write.result)
    return copy


def _keep_old_values(copy: Node) -> None:
    """Clones each view of the copy's source that is read later, so that the copy is not needed."""
    aliases = list(copy.all_input_nodes)
    for alias in aliases:
        # An item of a list of views is taken first, since the list itself cannot be cloned.
        for item in [x for x in alias.users if x.target is operator.getitem and x > copy]:
            copy.prepend(item)
        aliases += [x for x in alias.users if x < copy and _may_alias(x)]
        if readers := [x for x in alias.users if x > copy]:
            with copy.graph.inserting_before(copy):
                kept = copy.graph.call_function(_aten.clone.default, (alias,))
            kept.meta = dict(alias.meta)
            for reader in readers:
                reader.replace_input_with(alias, kept)


def _may_alias(node: Node) -> bool:
    """Whether the node may return a view of an operand. Schemas do not always say so."""
    value = node.meta.get("val")
    storages = {_storage(each.meta.get("val")) for each in node.all_input_nodes}
    if isinstance(node.target, torch._ops.OpOverload):
        return value is not None and (node.target.is_view or _storage(value) in storages - {None})
    return isinstance(value, torch.Tensor | list | tuple)


def _storage(value: object) -> int | None:
    return value.untyped_storage()._cdata if isinstance(value, torch.Tensor) else None
