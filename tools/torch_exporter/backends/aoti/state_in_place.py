"""Expresses a write to a part of the state in the form that Inductor makes in place."""

import torch


def put_rows(
    base: torch.Tensor, rows: torch.Tensor, values: torch.Tensor, accumulate: bool
) -> torch.Tensor:
    """Does what `state_writes.put_rows` does, without the view, which would make Inductor copy."""
    width = values.shape[1]
    # Only the leading axes are indexed. Each index selects the `step` elements of the other axes.
    leading = next(axis + 1 for axis, stride in enumerate(base.stride()) if width % stride == 0)
    step = base.stride(leading - 1)
    starts = (rows[:, None] * width + torch.arange(0, width, step, device=base.device)).view(-1)
    # The first index is not wrapped, so that a row past the last is still refused.
    indices = [starts // base.stride(0)]
    indices += [starts // base.stride(axis) % base.shape[axis] for axis in range(1, leading)]
    return base.index_put(
        tuple(indices), values.reshape(starts.numel(), *base.shape[leading:]), accumulate
    )
