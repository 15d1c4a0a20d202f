"""Calls torch.export on a module that takes flat tensors, with the shapes of a signature."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torch_artifacts.signature import Axis, Dim, TensorSpec
from torch_artifacts.tensors import DTYPES
from torch_exporter.capture import branch_constants, guards


def export_flat(
    module: torch.nn.Module,
    specs: Sequence[TensorSpec],
    dims: Mapping[str, Dim],
    *,
    strict: bool = False,
) -> torch.export.ExportedProgram:
    """Exports `module.forward(*tensors)` on new tensors, so that no two inputs alias."""
    sizes = guards.tracing_sizes(specs, dims)
    symbols = {
        # torch.export ignores sizes 0 and 1, so it would specialize a range of 1 to 2 to just 2.
        name: torch.export.Dim(name, min=dim.min, max=max(dim.max, 3))
        for name, dim in dims.items()
        if dim.min < dim.max
    }

    def example(spec: TensorSpec) -> torch.Tensor:
        shape = spec.shape_at(sizes)  # The values stay uninitialized, as tracing never reads them.
        return torch.empty_strided(shape, spec.strides(shape), dtype=DTYPES[spec.dtype])

    def dynamic_shape(spec: TensorSpec) -> dict[int, Any]:
        axes = {}
        for index, axis in enumerate(spec.shape):
            if isinstance(axis, Axis) and axis.dim in symbols:
                scaled = symbols[axis.dim] * axis.scale if axis.scale > 1 else symbols[axis.dim]
                axes[index] = scaled + axis.offset if axis.offset else scaled
        return axes

    with torch.no_grad(), guards.checked_during_export(specs, dims):
        program = torch.export.export(
            module,
            tuple(map(example, specs)),
            dynamic_shapes=(tuple(map(dynamic_shape, specs)),) if specs else None,
            strict=strict,
        )
    return branch_constants.lift(program)
