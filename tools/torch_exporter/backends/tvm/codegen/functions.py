"""The functions that networks spend their time in, as vector code. libm takes a lane at a time.

Each is within a few units in the last place of float32. float64 goes to libm.
"""

import math
from collections.abc import Sequence

import torch

from torch_exporter.backends.tvm.codegen.elements import Element

_LOG2_HIGH = 355 / 512  # So short that its multiples are exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the lowest bits.
_EXP_UNDERFLOW, _EXP_OVERFLOW = -104.0, 89.0
# erf(x) / x as a ratio of polynomials in x squared: a minimax fit on [0, 4], good to 2.5e-8.
_ERF_ABOVE = (1.12837914, 0.193545614, 0.0531018239, 0.0038833697, 0.000284566834, 1.98678243e-06)
_ERF_BELOW = (1.0, 0.50485789, 0.115350233, 0.0152073014, 0.00118557809, 3.74202252e-05)
_ERF_ROUNDS_TO_ONE = 3.92
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925)


def _polynomial(x: Element, coefficients: Sequence[float]) -> Element:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.times_plus(x, coefficient)
    return result


def exp(x: Element) -> Element:
    if x.dtype is not torch.float32:
        return x.libm("exp")
    # Masks are full of these, and computing an underflow is slow on many CPUs.
    vanishes = x < _EXP_UNDERFLOW
    x = vanishes.pick(0, x).minimum(_EXP_OVERFLOW)
    shifted = x.times_plus(math.log2(math.e), _ROUNDER)
    twos = shifted - _ROUNDER
    rest = twos.times_plus(_LOG2_HIGH - math.log(2), twos.times_plus(-_LOG2_HIGH, x))
    result = _polynomial(rest, [1 / math.factorial(power) for power in range(8)])
    # In two steps, since 2 ** twos itself may not be a float32.
    exponent = shifted.bits_as(torch.int32) - shifted.like(_ROUNDER).bits_as(torch.int32)
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        result = result * ((part + 127) << 23).bits_as(torch.float32)
    return vanishes.pick(0, result)


def erf(x: Element) -> Element:
    if x.dtype is not torch.float32:
        return x.libm("erf")
    square = x * x
    ratio = x * _polynomial(square, _ERF_ABOVE) / _polynomial(square, _ERF_BELOW)
    return (abs(x) > _ERF_ROUNDS_TO_ONE).pick(
        x.like(1).intrinsic("copysign", x), ratio.clamp(-1, 1)
    )


def tanh(x: Element) -> Element:
    if x.dtype is not torch.float32:
        return x.libm("tanh")
    size = abs(x)
    large = (1 - 2 / (exp(2 * size) + 1)).intrinsic("copysign", x)
    return (size < 0.35).pick(x * _polynomial(x * x, _TANH_SERIES), large)


def sigmoid(x: Element) -> Element:
    return 1 / (1 + exp(-x))
