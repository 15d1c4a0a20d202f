"""Traces an assignment to a buffer, `self.total = self.total + x`, as an in-place update.

torch.export follows such an assignment only in the root module, and drops any other.
"""

import contextlib
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.export import exported_program

from torch_exporter.errors import ExportError

_Snapshot = list[tuple[torch.nn.Module, str, torch.Tensor | None]]


def keep_needed_copies() -> contextlib.AbstractContextManager[Any]:
    """Keeps the copy into each buffer while exporting, if one of them does more than copy.

    A private pass of torch's drops them all. It loses any cast or broadcast, and counts two buffers
    that are assigned the same value as one.
    """
    drop_copies = exported_program._remove_unnecessary_copy_op_pass

    def unless_needed(module: torch.fx.GraphModule, signature: Any) -> Any:
        def source(node: Any) -> Any:
            return source(node.args[1]) if node.target is torch.ops.aten.copy.default else node

        def kinds(nodes: Sequence[Any]) -> str:
            return str([(x.meta["val"].dtype, x.meta["val"].shape) for x in nodes])

        results: Any = module.graph.output_node().args[0]
        buffers = results[: len(signature.buffers_to_mutate)]
        sources = list(map(source, buffers))
        is_needed = len(set(sources)) < len(sources) or kinds(sources) != kinds(buffers)
        return (module, signature) if is_needed else drop_copies(module, signature)

    return mock.patch.object(exported_program, "_remove_unnecessary_copy_op_pass", unless_needed)


def snapshot(model: torch.nn.Module) -> _Snapshot:
    return [
        (module, name, buffer)
        for module in model.modules()
        for name, buffer in module._buffers.items()
    ]


def write_back(before: _Snapshot, outputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Copies each assigned value into the tensor that it replaced, and returns the outputs."""
    assigned = []
    for module, name, old in before:
        new = module._buffers.get(name)
        if new is old:
            continue
        module._buffers[name] = old
        if old is None:
            continue  # It is a lazily filled cache, which the graph recomputes on each call.
        if new is None or (new.dtype, new.shape) != (old.dtype, old.shape):
            raise ExportError(
                f"the buffer '{name}' of {type(module).__name__} is given another dtype or shape, "
                "but state keeps both. Register it at its full size, and write into that."
            )
        assigned.append((old, new.clone()))
    if not assigned:
        return tuple(outputs)
    # The outputs are cloned first, since any of them may be a view of an old value.
    results = tuple(output.clone() for output in outputs)
    for old, value in assigned:
        old.copy_(value)
    return results
