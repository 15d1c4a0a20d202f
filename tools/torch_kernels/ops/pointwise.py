"""Elementwise operators. They fuse with each other, and into the kernel that makes their input."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import sympy
import torch

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Expr, Method, Result, Value
from torch_kernels.ir.expr import Operand
from torch_kernels.ir.method import EXPENSIVE
from torch_kernels.ir.vector_math import erf, exp, sigmoid_denominator, tanh
from torch_kernels.ops.registry import aten, lowers, prims

_Function = Callable[..., Expr]


def _rounding(intrinsic: str) -> _Function:
    return lambda x: x.intrinsic(intrinsic) if x.dtype.is_floating_point else x


def _sign(x: Expr) -> Expr:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _shift(x: Expr, count: Expr, is_left: bool) -> Expr:
    """Shifts bits by any count. LLVM's shifts are undefined beyond the width."""
    most = x.dtype.itemsize * 8 - 1
    fits = (count >= 0) & (count <= most)
    count = fits.select(count, most)
    if is_left or not x.dtype.is_signed:
        return fits.select(x << count if is_left else x >> count, 0)
    return x >> count


def _skipping_nan(choose: _Function) -> _Function:
    return lambda x, y: choose(x.isnan().select(y, x), y.isnan().select(x, y))


def _libm(name: str) -> _Function:
    return lambda x, *others: x.libm(name, *others)


def _softplus(x: Expr, beta: Operand = 1, threshold: Operand = 20) -> Expr:
    scaled = x * beta
    return (scaled > threshold).select(x, exp(scaled).libm("log1p") / beta)


_IN_LIBM = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erfc exp2 expm1 hypot lgamma log log10 log1p "
    "log2 sin sinh tan"
)
# Every argument of these is an operand, and is first converted to the result's dtype.
_CHEAP: dict[str, _Function] = {
    "abs": abs,
    "neg": operator.neg,
    "sign": _sign,
    "sgn": _sign,
    "mul": operator.mul,
    "maximum": Expr.maximum,
    "minimum": Expr.minimum,
    "fmax": _skipping_nan(Expr.maximum),
    "fmin": _skipping_nan(Expr.minimum),
    "clamp_min": Expr.maximum,
    "clamp_max": Expr.minimum,
    "relu": lambda x: x.maximum(0),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "leaky_relu": lambda x, slope=0.01: (x > 0).select(x, x * slope),
    "hardsigmoid": lambda x: (x + 3).clamp(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamp(0, 6) / 6,
    "reciprocal": lambda x: 1 / x,
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "copysign": lambda x, sign: x.intrinsic("copysign", sign),
    "ceil": _rounding("ceil"),
    "floor": _rounding("floor"),
    "trunc": _rounding("trunc"),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
    "bitwise_left_shift": partial(_shift, is_left=True),
    "bitwise_right_shift": partial(_shift, is_left=False),
    "__lshift__": partial(_shift, is_left=True),
    "__rshift__": partial(_shift, is_left=False),
}
_EXPENSIVE: dict[str, _Function] = {
    "exp": exp,
    "erf": erf,
    "tanh": tanh,
    "sigmoid": lambda x: 1 / sigmoid_denominator(x),
    "silu": lambda x: x / sigmoid_denominator(x),
    "softplus": _softplus,
    **{name: _libm(name) for name in _IN_LIBM.split()},
}
_COMPARISONS: dict[str, _Function] = {
    "eq": Expr.equals,
    "ne": lambda x, y: ~x.equals(y),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def _elementwise(function: _Function, cost: int) -> Callable[..., Value]:
    return lambda method, out, *operands: method.map(function, operands, out.dtype, cost=cost)


def _compare(function: _Function, method: Method, out: Result, x: Any, y: Any) -> Value:
    common = torch.result_type(_example(x), _example(y))
    common = torch.uint8 if common is torch.bool else common
    return method.map(function, [x, y], torch.bool, inputs_as=[common] * 2)


def _example(operand: Any) -> Any:
    """Returns a stand-in that has the same effect on type promotion."""
    if isinstance(operand, Value):
        return torch.empty([1] * operand.rank, dtype=operand.dtype)
    if isinstance(operand, sympy.Basic):
        return 1 if operand.is_integer else 1.0
    return operand


for _table, _cost in ((_CHEAP, 1), (_EXPENSIVE, EXPENSIVE)):
    for _name, _function in _table.items():
        _operators = [getattr(space, _name) for space in (aten, prims) if hasattr(space, _name)]
        lowers(*_operators, pointwise=True)(_elementwise(_function, _cost))
for _name, _function in _COMPARISONS.items():
    _operators = [getattr(aten, _name), getattr(prims, _name)]
    lowers(*_operators, pointwise=True)(partial(_compare, _function))
lowers(aten.round.default, prims.round, pointwise=True)(_elementwise(_rounding("roundeven"), 1))


def _add_or_sub(
    combine: _Function, method: Method, out: Result, x: Any, y: Any, alpha: Any = 1
) -> Value:
    # Unlike a multiplication, an addition first rounds its operands to a half type.
    if alpha == 1:
        return method.map(combine, [x, y], out.dtype, inputs_as=[out.dtype] * 2)
    operands, types = [x, y, alpha], [out.dtype] * 3
    return method.map(lambda x, y, by: combine(x, y * by), operands, out.dtype, inputs_as=types)


lowers(aten.add, prims.add, pointwise=True)(partial(_add_or_sub, operator.add))
lowers(aten.sub, prims.sub, pointwise=True)(partial(_add_or_sub, operator.sub))


def _divide(function: _Function, method: Method, out: Result, x: Any, y: Any) -> Value:
    """Lowers a division. `function` takes the dividend, truncated quotient, remainder, divisor."""
    if out.dtype.is_floating_point:

        def of_floats(x: Expr, y: Expr) -> Expr:
            return function(x, (x / y).intrinsic("trunc"), x % y, y)

        return method.map(of_floats, [x, y], out.dtype, inputs_as=[out.dtype] * 2, cost=EXPENSIVE)

    def of_integers(x: Expr, y: Expr) -> Expr:
        # The CPU traps on dividing by 0, and on dividing the lowest integer by -1.
        negates = y.equals(-1) if y.dtype.is_signed else y < 0
        safe = (negates | y.equals(0)).select(1, y)
        return function(x, negates.select(-x, x / safe), x % safe, y)

    if not isinstance(y, int) or y == 0:
        y = method.reusable(y) if isinstance(y, Value) else y
        nonzero = method.map(lambda y: ~y.equals(0), [y], torch.bool, inputs_as=[out.dtype])
        method.require(nonzero, "an integer is divided by zero")
    return method.map(of_integers, [x, y], out.dtype, cost=EXPENSIVE)


def _signs_differ(rest: Expr, y: Expr) -> Expr:
    return ~rest.equals(0) & ((rest < 0) ^ (y < 0))


def _floor_divide(x: Expr, truncated: Expr, rest: Expr, y: Expr) -> Expr:
    if x.dtype.is_floating_point:
        # As in Python: x / y may round up to an integer that the true ratio falls short of.
        truncated = y.equals(0).select(x / y, ((x - rest) / y).intrinsic("roundeven"))
        return (_signs_differ(rest, y) & ~y.equals(0)).select(truncated - 1, truncated)
    return _signs_differ(rest, y).select(truncated - 1, truncated)


@lowers(aten.div, pointwise=True)
def _div(method: Method, out: Result, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if not rounding_mode:
        return method.map(operator.truediv, [x, y], out.dtype)
    if rounding_mode == "floor":
        return _divide(_floor_divide, method, out, x, y)
    return _divide(lambda x, truncated, rest, y: truncated, method, out, x, y)


def _remainder(x: Expr, truncated: Expr, rest: Expr, y: Expr) -> Expr:
    return _signs_differ(rest, y).select(rest + y, rest)


lowers(aten.floor_divide, pointwise=True)(partial(_divide, _floor_divide))
lowers(aten.fmod, prims.fmod, pointwise=True)(partial(_divide, lambda x, truncated, rest, y: rest))
lowers(aten.remainder, prims.remainder, pointwise=True)(partial(_divide, _remainder))


@lowers(aten.pow, prims.pow, pointwise=True)
def _pow(method: Method, out: Result, x: Any, exponent: Any) -> Value:
    is_number = isinstance(exponent, int | float)
    if is_number and exponent in (1, 2, 3):
        factors = int(exponent)
        return method.map(lambda x: reduce(operator.mul, [x] * factors), [x], out.dtype)
    if is_number and exponent in (0.5, -0.5, -1):
        name = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent]
        return method.map(_CHEAP[name], [x], out.dtype)
    power = _libm("pow") if out.dtype.is_floating_point else _integer_power
    return method.map(power, [x, exponent], out.dtype, inputs_as=[out.dtype] * 2, cost=EXPENSIVE)


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    result, square = base.coerce(1), base
    for bit in range(base.dtype.itemsize * 8 - base.dtype.is_signed):
        result = ((exponent >> bit) & 1).equals(1).select(result * square, result)
        square = square * square
    return ((exponent < 0) & ~abs(base).equals(1)).select(0, result)


@lowers(aten.clamp, pointwise=True)
def _clamp(method: Method, out: Result, x: Value, min: Any = None, max: Any = None) -> Value:
    for bound, limit in ((min, Expr.maximum), (max, Expr.minimum)):
        x = x if bound is None else method.map(limit, [x, bound], out.dtype)
    return x


@lowers(aten.gelu, pointwise=True)
def _gelu(method: Method, out: Result, x: Value, approximate: str = "none") -> Value:
    def gelu(x: Expr) -> Expr:
        if approximate == "tanh":
            return x * 0.5 * (1 + tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
        return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))

    return method.map(gelu, [x], out.dtype, cost=EXPENSIVE)


@lowers(aten.where.self, prims.where, pointwise=True)
def _where(method: Method, out: Result, condition: Value, x: Any, y: Any) -> Value:
    types = [torch.bool, out.dtype, out.dtype]
    return method.map(Expr.select, [condition, x, y], out.dtype, inputs_as=types)


@lowers(aten.masked_fill, pointwise=True)
def _masked_fill(method: Method, out: Result, x: Value, mask: Value, value: Any) -> Value:
    return _where(method, out, mask, value, x)


@lowers(aten.isnan, pointwise=True)
def _isnan(method: Method, out: Result, x: Value) -> Value:
    return method.map(Expr.isnan, [x], torch.bool, inputs_as=[compute_dtype(x.dtype)])


@lowers(aten.signbit, prims.signbit, pointwise=True)
def _signbit(method: Method, out: Result, x: Value) -> Value:
    types = [torch.float64]
    return method.map(lambda x: x.bitcast(torch.int64) < 0, [x], torch.bool, inputs_as=types)


@lowers(
    aten._to_copy,
    aten.alias,
    aten.clone,
    aten.detach,
    aten.lift_fresh_copy,
    prims.clone,
    prims.convert_element_type,
    pointwise=True,
)
def _convert(method: Method, out: Result, x: Value, *_type: Any, **_layout: Any) -> Value:
    return method.cast(x, out.dtype)


@lowers(aten.copy.default)
def _copy(
    method: Method, out: Result, _old: Value, new: Value, _non_blocking: bool = False
) -> Value:
    return method.cast(new, out.dtype).expand(out.shape)
