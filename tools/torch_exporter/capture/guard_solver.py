"""Proves that a guard holds over whole ranges of sizes, or finds sizes at which it fails.

Interval arithmetic settles most guards at once. Otherwise the ranges are split, by remainder if the
guard divides by a constant and in half if not, until they are small enough to try every size. The
sympy functions that guards are made of are private to torch.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import sympy
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Ranges = Mapping[sympy.Symbol, range]
Point = dict[sympy.Symbol, int]

_MAX_POINTS = 2**16
_MAX_STEPS = 600  # Each tries at most that many points, so giving up takes some seconds.
_MAX_PERIOD = 256
_DIVISIONS = (functions.FloorDiv, functions.Mod, functions.PythonMod)


class Unproven(Exception):
    """No counterexample was found, but not every size could be covered."""


def counterexample(condition: Any, ranges: Ranges) -> Point | None:
    """Returns sizes at which the condition is false, or None if there are none."""
    try:
        return _search(condition, ranges, itertools.count(), by_remainder=True)
    except Unproven:
        if not _periods(condition):
            raise
    # With several dims, halving may take fewer steps than trying each combination of remainders.
    return _search(condition, ranges, itertools.count(), by_remainder=False)


def _search(
    condition: Any, ranges: Ranges, steps: Iterator[int], *, by_remainder: bool
) -> Point | None:
    if next(steps) == _MAX_STEPS:
        raise Unproven
    if not all(ranges.values()):
        return None
    if math.prod(map(len, ranges.values())) <= _MAX_POINTS:
        return _try_every_size(condition, ranges)
    condition = _simplified(condition, ranges)
    if condition is sympy.true:
        return None
    smallest = {symbol: sizes[0] for symbol, sizes in ranges.items()}
    if not condition.free_symbols:
        return smallest
    ranges = {each: ranges[each] for each in ranges if each in condition.free_symbols}
    if by_remainder and (periods := _periods(condition)):
        symbol, period = periods.popitem()
        for first in ranges[symbol][:period]:
            count = len(ranges[symbol][first - ranges[symbol][0] :: period])
            # Torch's symbols are positive, so the multiples are counted from 1.
            size = first + period * (symbol - 1)
            shifted = condition.xreplace({symbol: sympy.expand(size)})
            parts = {**ranges, symbol: range(1, count + 1)}
            if found := _search(shifted, parts, steps, by_remainder=bool(periods)):
                return smallest | found | {symbol: int(size.subs(found))}
        return None
    symbol = max(ranges, key=lambda each: len(ranges[each]))
    middle = len(ranges[symbol]) // 2
    for half in (ranges[symbol][:middle], ranges[symbol][middle:]):
        if found := _search(condition, {**ranges, symbol: half}, steps, by_remainder=False):
            return smallest | found
    return None


def as_function(condition: Any, symbols: Iterable[sympy.Symbol]) -> Callable[..., bool]:
    """Returns the condition as Python code, which runs far faster than sympy's substitution."""
    text = f"lambda {', '.join(map(str, symbols))}: {PythonPrinter().doprint(condition)}"
    return eval(text, dict(SYMPY_INTERP))  # type: ignore[no-any-return]


def _try_every_size(condition: Any, ranges: Ranges) -> Point | None:
    holds = as_function(condition, ranges)
    for point in itertools.product(*ranges.values()):
        if not holds(*point):
            return dict(zip(ranges, point, strict=True))
    return None


def _periods(condition: Any) -> dict[sympy.Symbol, int]:
    """Returns, for each symbol that is divided by constants, the period of its remainders."""

    def period(expr: Any, symbol: sympy.Symbol) -> int:
        inner = math.lcm(*(period(each, symbol) for each in expr.args))
        divides = isinstance(expr, _DIVISIONS) and expr.args[1].is_Integer and expr.has(symbol)
        return inner * abs(int(expr.args[1])) if divides else inner

    found = {each: period(condition, each) for each in sorted(condition.free_symbols, key=str)}
    return {symbol: step for symbol, step in found.items() if 1 < step <= _MAX_PERIOD}


def _simplified(condition: Any, ranges: Ranges) -> Any:
    """Replaces each part of the condition that the ranges decide, from the innermost outwards."""
    intervals = {symbol: ValueRanges(sizes[0], sizes[-1]) for symbol, sizes in ranges.items()}

    def decided(relation: Any) -> Any:
        if not isinstance(relation, sympy.Rel):
            return relation
        # Intervals are tighter where each symbol occurs only once.
        difference = sympy.expand(relation.lhs - relation.rhs)
        for form in (difference, sympy.factor_terms(difference)):
            bounds = bound_sympy(relation.func(form, 0), intervals)
            if bounds.is_singleton():
                return bounds.lower
        return relation

    def simplify(expr: Any) -> Any:
        if not expr.args:
            return expr
        expr = expr.func(*map(simplify, expr.args))
        if isinstance(expr, functions.Min | functions.Max):
            beats = sympy.Le if isinstance(expr, functions.Min) else sympy.Ge
            for each in expr.args:
                if all(decided(beats(each, other)) is sympy.true for other in expr.args):
                    return each
        if isinstance(expr, _DIVISIONS) and expr.args[1].is_Integer:
            return _folded_division(expr)
        return decided(expr)

    return simplify(condition)


def _folded_division(division: Any) -> Any:
    """Folds a division by a constant that divides every term but the dividend's constant one."""
    dividend, divisor = division.args
    constant, rest = sympy.expand(dividend).as_coeff_Add()
    if any(term.as_coeff_Mul()[0] % divisor for term in sympy.Add.make_args(rest)):
        return division
    if isinstance(division, functions.FloorDiv):
        return sympy.expand(rest / divisor) + constant // divisor
    return constant % divisor
