"""Traces `self.total = self.total + x` as a change in place.

torch.export follows an assignment to a buffer only in the root module, and drops any other.
"""

from collections.abc import Sequence

import torch

from torch_exporter.errors import ExportError

_Snapshot = list[tuple[torch.nn.Module, str, torch.Tensor | None]]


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
            continue  # A cache, which the graph fills anew on each call.
        if new is None or (new.dtype, new.shape) != (old.dtype, old.shape):
            raise ExportError(
                f"the buffer '{name}' of {type(module).__name__} is given another dtype or shape, "
                "but state keeps both. Register it at its full size, and write into that."
            )
        assigned.append((old, new.clone()))
    if not assigned:
        return tuple(outputs)
    # Copies come first, since any of these may be a view of an old value.
    results = tuple(output.clone() for output in outputs)
    for old, value in assigned:
        old.copy_(value)
    return results
