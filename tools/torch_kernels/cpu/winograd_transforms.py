"""The one-dimensional transforms of Winograd's minimal filtering for 3 taps (Toom-Cook).

They evaluate polynomials at 0, at infinity, and at pairs of points p and -p. A pair shares its sums
of even and of odd powers, which nearly halves the work.
"""

import math
from collections.abc import Sequence

from numpy.polynomial.polynomial import polyfromroots

from torch_kernels.ir import Expr

# The positive points, by outputs for each tile. The usual 1 and 2 would round several times worse.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}


def of_inputs(points: Sequence[float], x: Sequence[Expr]) -> list[Expr]:
    every = polyfromroots([p * p for p in points]).tolist()
    results = [_weighted_sum(every, x[::2])]
    for p in points:
        others = polyfromroots([q * q for q in points if q != p]).tolist()
        even, odd = _weighted_sum(others, x[2::2]), _weighted_sum(others, x[1:-1:2])
        results += [odd.mul_add(p, even), odd.mul_add(-p, even)]
    return [*results, _weighted_sum(every, x[1::2])]


def of_filter(points: Sequence[float], taps: Sequence[Expr]) -> list[Expr]:
    results = [taps[0]]
    for p in points:
        even = taps[2].mul_add(p * p, taps[0])
        results += [taps[1].mul_add(p, even), taps[1].mul_add(-p, even)]
    return [*results, taps[2]]


def to_outputs(points: Sequence[float], products: Sequence[Expr]) -> list[Expr]:
    at_zero, *paired, at_infinity = products
    pairs = list(zip(paired[::2], paired[1::2], strict=True))
    sums, differences = [a + b for a, b in pairs], [a - b for a, b in pairs]
    # These are the denominators of Lagrange's interpolation.
    scales = [2 * p * p * math.prod(p * p - q * q for q in points if q != p) for p in points]
    results = []
    for power in range(len(paired)):
        factors = [p**power / scale for p, scale in zip(points, scales, strict=True)]
        terms = differences if power % 2 else sums
        if power == 0:
            factors, terms = [*factors, 1 / math.prod(-p * p for p in points)], [*terms, at_zero]
        if power == len(paired) - 1:
            factors, terms = [*factors, 1], [*terms, at_infinity]
        results.append(_weighted_sum(factors, terms))
    return results


def _weighted_sum(factors: Sequence[float], terms: Sequence[Expr]) -> Expr:
    total = terms[-1] * factors[-1]  # Most last factors are 1, which LLVM drops.
    for factor, term in zip(factors[:-1], terms[:-1], strict=True):
        total = term.mul_add(factor, total)
    return total
