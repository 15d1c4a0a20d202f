"""Relates the symbolic sizes of a traced program to the signature's dims."""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from torch_artifacts.signature import Dim, TensorSpec
from torch_exporter.capture import guards
from torch_exporter.capture.cuts import Cut, RangeError
from torch_exporter.capture.graph import all_nodes, dynamic_axes, named_arguments
from torch_exporter.lowering.provenance import origin_of

aten = torch.ops.aten
_NEAR = 4  # How many sizes from each minimum on are tried.
_SLICES = (
    aten.slice.Tensor,
    aten.slice_scatter.default,
    aten.select.int,
    aten.select_scatter.default,
)


def ranges(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim]
) -> dict[Any, Dim]:
    """Returns the range of each symbol. `specs` describe the module's last arguments."""
    found = {}
    for axis, length in dynamic_axes(module.graph, specs):
        if isinstance(length, torch.SymInt) and (expr := length.node.expr).free_symbols:
            (symbol,) = expr.free_symbols
            sizes = dataclasses.astuple(dims[axis.dim])
            offset, scale = int(expr.subs(symbol, 0)), int(expr.coeff(symbol))
            found[symbol] = Dim(*((axis.length(size) - offset) // scale for size in sizes))
    return found


def require_every_size(
    module: torch.fx.GraphModule,
    specs: Sequence[TensorSpec],
    dims: Mapping[str, Dim],
    compiler: str,
) -> None:
    """Raises if code generated from the traced module would be wrong at some size in `dims`."""
    guards.require_whole_range(module, specs, dims, compiler)
    lengths = (x for x in dynamic_axes(module.graph, specs) if isinstance(x[1], torch.SymInt))
    names = {
        symbol: axis.dim for axis, length in lengths for symbol in length.node.expr.free_symbols
    }
    symbols = ranges(module, specs, dims)
    for node, point, length in _overrunning_slices(module, symbols):
        # With the dim fixed at its minimum, tracing sees the true lengths.
        name = next(names[x] for x in point if point[x] < symbols[x].max)
        raise RangeError(
            f"{compiler} cannot compile {node.target}{origin_of(node).place} for an axis of length "
            f"{length}, which the slice overruns. Raise that dim's minimum.",
            Cut(name, [dims[name].min + 1]),
        )


def _overrunning_slices(
    module: torch.fx.GraphModule, symbols: Mapping[Any, Dim]
) -> Iterator[tuple[torch.fx.Node, dict[Any, int], int]]:
    """Yields each slice that overruns near a dim's minimum, with the sizes and the axis's length.

    Tracing assumes that every length is at least 2, so that `x[:2]` always has two elements. ATen's
    kernels clamp the slice, but generated code would run past the end.
    """
    for node in all_nodes(module):
        if node.target not in _SLICES:
            continue
        args: Any = torch.fx.map_arg(named_arguments(node), lambda each: each.meta["val"])
        axis, part = args["dim"], args.get("src", node.meta["val"])
        sizes = [args["input"].shape[axis]]
        if "index" in args:
            sizes.append(args["index"])
        else:
            end = sys.maxsize if args["end"] is None else args["end"]
            start = 0 if args["start"] is None else args["start"]
            sizes += [start, end, args["step"], part.shape[axis]]
        *samples, (_, largest) = _samples(sizes, symbols)
        yield from ((node, point, x[0]) for point, x in samples if not _fits(x, largest))


def _samples(
    sizes: Sequence[Any], symbols: Mapping[Any, Dim]
) -> list[tuple[dict[Any, int], list[int]]]:
    """Evaluates the sizes near the dims' minima, and last at their maxima."""
    exprs = [x.node.expr if isinstance(x, torch.SymInt) else sympy.Integer(x) for x in sizes]
    used = sorted({symbol for each in exprs for symbol in each.free_symbols}, key=str)
    if not set(used) <= symbols.keys():
        return [({}, [])]
    dims = [symbols[each] for each in used]
    values = [[*range(dim.min, min(dim.min + _NEAR, dim.max)), dim.max] for dim in dims]
    points = (
        dict(zip(used, map(sympy.Integer, x), strict=True)) for x in itertools.product(*values)
    )
    return [(point, [int(each.xreplace(point)) for each in exprs]) for point in points]


def _fits(sample: Sequence[int], largest: Sequence[int]) -> bool:
    """Whether a slice or index behaves at the sizes in `sample` as it does at the largest."""
    length, start, *rest = sample
    counts_from_same_end = (start < 0) == (largest[1] < 0)
    if not rest:
        return counts_from_same_end and -length <= start < length
    end, step, count = rest
    return len(range(length)[start:end:step]) == count and (counts_from_same_end or count == 0)
