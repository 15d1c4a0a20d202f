"""Ties the symbols in a traced program's sizes to the signature's dims."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.operator_schemas import normalize_function

from torch_artifacts.signature import Axis, Dim, TensorSpec
from torch_exporter.capture import guards
from torch_exporter.errors import ExportError
from torch_exporter.lowering.origins import origin_of

aten = torch.ops.aten
_CUTS = (
    aten.slice.Tensor,
    aten.slice_scatter.default,
    aten.select.int,
    aten.select_scatter.default,
)


def ranges(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim]
) -> dict[Any, Dim]:
    """`specs` are for its last arguments."""
    placeholders = module.graph.find_nodes(op="placeholder")
    examples = [node.meta["val"] for node in placeholders[len(placeholders) - len(specs) :]]
    found = {}
    for spec, example in zip(specs, examples, strict=True):
        for axis, length in zip(spec.shape, example.shape, strict=True):
            expr = length.node.expr if isinstance(length, torch.SymInt) else sympy.Integer(length)
            if isinstance(axis, Axis) and expr.free_symbols:
                (symbol,) = expr.free_symbols
                sizes = dataclasses.astuple(dims[axis.dim])
                offset, scale = int(expr.subs(symbol, 0)), int(expr.coeff(symbol))
                found[symbol] = Dim(*((axis.length(size) - offset) // scale for size in sizes))
    return found


def require_every_size(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> None:
    """For a compiler that has traced the module, and makes its own code for it."""
    guards.require_whole_range(module, specs, dims, who)
    _require_cuts_fit(module, ranges(module, specs, dims), who)


def _require_cuts_fit(module: torch.fx.GraphModule, symbols: Mapping[Any, Dim], who: str) -> None:
    """Tracing takes every length to be 2 or more, and so `x[:2]` to have two elements.

    ATen's kernels clamp, but generated code would run past the end.
    """
    modules = [each for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    for node in (node for each in modules for node in each.graph.nodes):
        if node.target not in _CUTS:
            continue
        normalized = normalize_function(node.target, node.args, node.kwargs, None, None, True)
        assert normalized
        given: Any = torch.fx.map_arg(normalized.kwargs, lambda each: each.meta["val"])
        axis, part = given["dim"], given.get("src", node.meta["val"])
        sizes = [given["input"].shape[axis]]
        if "index" in given:
            sizes.append(given["index"])
        else:
            end = sys.maxsize if given["end"] is None else given["end"]
            sizes += [given["start"] or 0, end, given["step"], part.shape[axis]]
        *samples, largest = _samples(sizes, symbols)
        for sample in samples:
            if not _fits(sample, largest):
                raise ExportError(
                    f"{who} cannot compile {node.target}{origin_of(node).place} for an axis of "
                    f"length {sample[0]}, which the cut does not fit. Raise that dim's minimum."
                )


def _samples(sizes: Sequence[Any], symbols: Mapping[Any, Dim]) -> list[list[int]]:
    """Their values near the dims' minima, and last at the maxima."""
    exprs = [x.node.expr if isinstance(x, torch.SymInt) else sympy.Integer(x) for x in sizes]
    used = list({symbol for each in exprs for symbol in each.free_symbols})
    if not set(used) <= symbols.keys():
        return [[]]
    dims = [symbols[each] for each in used]
    values = [[*range(dim.min, min(dim.min + 4, dim.max)), dim.max] for dim in dims]
    points = (
        dict(zip(used, map(sympy.Integer, x), strict=True)) for x in itertools.product(*values)
    )
    return [[int(each.xreplace(point)) for each in exprs] for point in points]


def _fits(sample: Sequence[int], largest: Sequence[int]) -> bool:
    length, start, *rest = sample
    counts_from_same_end = (start < 0) == (largest[1] < 0)
    if not rest:
        return counts_from_same_end and -length <= start < length
    end, step, count = rest
    return len(range(length)[start:end:step]) == count and (counts_from_same_end or count == 0)
