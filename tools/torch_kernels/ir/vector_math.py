"""Vectorized exp, erf and tanh. libm would take one lane at a time.

Each is accurate to a few units in the last place of float32. float64 goes to libm.
"""

import math
from collections.abc import Sequence

import torch

from torch_kernels.ir.expr import Expr

_LOG2_HIGH = 355 / 512  # This has so few bits that its multiples are exact.
ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.
_EXP_UNDERFLOW, _EXP_OVERFLOW = -104.0, 89.0
_EXPONENT_BIAS = 127
# exp(x) as a polynomial: a minimax fit where |x| <= log(2) / 2, good to 9e-8.
_EXP_FIT = (1.0, 0.999999705, 0.499991461, 0.166676401, 0.0418983908, 0.0082902295)
# erf(x) / x as a ratio of polynomials in x squared: a minimax fit on [0, 4], good to 2.5e-8.
_ERF_ABOVE = (1.12837914, 0.193545614, 0.0531018239, 0.0038833697, 0.000284566834, 1.98678243e-06)
_ERF_BELOW = (1.0, 0.50485789, 0.115350233, 0.0152073014, 0.00118557809, 3.74202252e-05)
_ERF_ROUNDS_TO_ONE = 3.92
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.mul_add(x, coefficient)
    return result


def exp(x: Expr) -> Expr:
    if x.dtype is not torch.float32:
        return x.libm("exp")
    # Attention masks are full of such values, and an underflow is slow on many CPUs.
    vanishes = x < _EXP_UNDERFLOW
    x = vanishes.select(0, x).minimum(_EXP_OVERFLOW)
    shifted = x.mul_add(math.log2(math.e), ROUNDER)
    twos = shifted - ROUNDER
    rest = twos.mul_add(_LOG2_HIGH - math.log(2), twos.mul_add(-_LOG2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    # The scaling takes two steps, since 2 ** twos itself may not fit in float32.
    exponent = shifted.bitcast(torch.int32) - shifted.coerce(ROUNDER).bitcast(torch.int32)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * ((part + _EXPONENT_BIAS) << 23).bitcast(torch.float32)
    return vanishes.select(0, result)


def _split_exp(x: Expr) -> tuple[Expr, Expr]:
    """Returns two factors of exp(x), for x from -88 to 89. At the ends they give 0 and infinity."""
    shifted = x.mul_add(math.log2(math.e), ROUNDER + _EXPONENT_BIAS)
    rest = (shifted - (ROUNDER + _EXPONENT_BIAS)).mul_add(-math.log(2), x)
    # Estrin's scheme has a shorter chain of dependent steps than Horner's.
    pairs = [_polynomial(rest, _EXP_FIT[n : n + 2]) for n in range(0, len(_EXP_FIT), 2)]
    square = rest * rest
    fraction = pairs[2].mul_add(square, pairs[1]).mul_add(square, pairs[0])
    return fraction, (shifted.bitcast(torch.int32) << 23).bitcast(torch.float32)


def exp_of_negative(x: Expr) -> Expr:
    """Does what `exp` does in half the time, if x <= 0. A result below 1e-38 may come out as 0."""
    if x.dtype is not torch.float32:
        return exp(x)
    fraction, power = _split_exp(x.maximum(-88))
    return fraction * power


def sigmoid_denominator(x: Expr) -> Expr:
    """Returns 1 + exp(-x). It is quicker than `exp`, since it need not handle an underflow."""
    if x.dtype is not torch.float32:
        return 1 + exp(-x)
    fraction, power = _split_exp(-x.clamp(-_EXP_OVERFLOW, 30))
    return fraction.mul_add(power, 1)


def erf(x: Expr) -> Expr:
    if x.dtype is not torch.float32:
        return x.libm("erf")
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    saturates = abs(x) > _ERF_ROUNDS_TO_ONE
    return saturates.select(x.coerce(1).intrinsic("copysign", x), ratio.clamp(-1, 1))


def tanh(x: Expr) -> Expr:
    if x.dtype is not torch.float32:
        return x.libm("tanh")
    size = abs(x)
    large = (1 - 2 / sigmoid_denominator(-2 * size)).intrinsic("copysign", x)
    return (size < 0.35).select(x * _polynomial(x * x, _TANH_SERIES), large)
