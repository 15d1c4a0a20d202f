"""Handles an input's axis that is computed from dims, such as `past + seq` or `n // 2`.

torch.export has no such axes. Tracing and back ends therefore see each as a dim of its own, and the
runtime checks the relation before a call.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch

from torch_artifacts.signature import Axis, DerivedAxis, Dim, TensorSpec

_Length = Callable[[Mapping[str, int]], int]


def fit(length: _Length, dims: Mapping[str, Dim]) -> DerivedAxis | None:
    """Guesses a formula from lengths at a few sizes. The caller must check it at other sizes.

    It is a sum of terms with one or two dims each, any of which may be floor-divided by a constant.
    """
    smallest = {name: dim.min for name, dim in dims.items()}
    base, steps, factors, first_steps = length(smallest), {}, {}, {}
    for name, dim in dims.items():
        if dim.min < dim.max:
            first, divisor = _first_step(length, smallest, name, dim.max)
            shift, symbol = -first % divisor, sympy.Symbol(name)
            shifted = DerivedAxis("+", (name, shift)) if shift else name
            factors[symbol] = DerivedAxis("//", (shifted, divisor)) if divisor > 1 else name
            steps[name], first_steps[name] = symbol + 1 - (first + shift) // divisor, first

    def growth(*names: str) -> int:
        return length(smallest | {name: first_steps[name] for name in names}) - base

    formula = base + sum(growth(name) * steps[name] for name in steps)
    for a, b in itertools.combinations(steps, 2):
        formula += (growth(a, b) - growth(a) - growth(b)) * steps[a] * steps[b]

    def converted(expr: Any) -> Any:
        if not expr.args:
            return factors.get(expr) or int(expr)
        operands = expr.as_ordered_terms() if expr.is_Add else expr.as_ordered_factors()
        operator = "+" if expr.is_Add else "*"
        return functools.reduce(lambda *x: DerivedAxis(operator, x), map(converted, operands))

    axis = converted(sympy.expand(formula))
    return axis if isinstance(axis, DerivedAxis) else None


def _first_step(
    length: _Length, smallest: dict[str, int], name: str, largest: int
) -> tuple[int, int]:
    """Returns the first size at which the length grows, and the distance between such sizes."""

    def next_step(start: int) -> int:
        before, stop = length(smallest | {name: start}), start + 1
        if length(smallest | {name: largest}) == before:
            return largest + 1
        while length(smallest | {name: stop}) == before:  # Small inputs are quicker to make.
            stop = min(2 * stop, largest)
        return bisect.bisect_right(
            range(stop), before, start, key=lambda x: length(smallest | {name: x})
        )

    if (first := next_step(smallest[name])) > largest:
        return smallest[name] + 1, 1
    return first, max(next_step(first) - first, first - smallest[name])


def first_nonzero(specs: Sequence[TensorSpec], dims: Mapping[str, Dim], name: str) -> list[int]:
    """Returns for each derived axis the size of that dim from which it is not empty."""
    largest, dim = {x: each.max for x, each in dims.items()}, dims[name]

    def first(axis: DerivedAxis) -> int:
        sizes = range(dim.max + 1)
        return bisect.bisect(sizes, 0, dim.min, key=lambda x: axis.length(largest | {name: x}))

    return [first(x) for spec in specs for x in spec.shape if isinstance(x, DerivedAxis)]


def as_dims(
    specs: Sequence[TensorSpec], dims: Mapping[str, Dim]
) -> tuple[tuple[TensorSpec, ...], dict[str, Dim]]:
    """Returns the specs and the dims, with a new dim in place of each derived axis."""
    extended = dict(dims)

    def plain(axis: Any) -> Any:
        if not isinstance(axis, DerivedAxis):
            return axis
        corners = itertools.product(*({dim.min, dim.max} for dim in dims.values()))
        lengths = [axis.length(dict(zip(dims, sizes, strict=True))) for sizes in corners]
        typical = axis.length({name: dim.typical for name, dim in dims.items()})
        name = f"derived_axis{len(extended)}"
        extended[name] = Dim(min(lengths), typical, max(lengths))
        return Axis(name)

    return tuple(dataclasses.replace(x, shape=tuple(map(plain, x.shape))) for x in specs), extended


def related(specs: Sequence[TensorSpec], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the traced inputs, with each derived axis's length expressed in the dims."""
    sizes = {
        axis.dim: (length - axis.offset) // axis.scale
        for spec, tensor in zip(specs, inputs, strict=True)
        for axis, length in zip(spec.shape, tensor.shape, strict=True)
        if isinstance(axis, Axis)
    }
    results = list(inputs)
    for number, spec in enumerate(specs):
        for index, axis in enumerate(spec.shape):
            if isinstance(axis, DerivedAxis):
                # A view would need a guard, with which tracing might replace a dim instead.
                positions = torch.arange(axis.length(sizes))
                results[number] = results[number].index_select(index, positions)
    return results
