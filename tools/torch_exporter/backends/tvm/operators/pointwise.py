"""Operators that work on each element alone."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from torch_exporter.backends.tvm.codegen import functions
from torch_exporter.backends.tvm.codegen.elements import Element, Operand, computed_as
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.values import Value
from torch_exporter.backends.tvm.operators.registry import Result, aten, lowers, prims

DEAR = 16  # The cost of a function such as exp.
_Function = Callable[..., Element]


def _rounding(intrinsic: str) -> _Function:
    return lambda x: x.intrinsic(intrinsic) if x.dtype.is_floating_point else x


def _sign(x: Element) -> Element:
    return x if x.dtype is torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _shift(is_left: bool) -> _Function:
    """A count that is negative or too large shifts every bit out, which LLVM leaves undefined."""

    def shift(x: Element, count: Element) -> Element:
        most = x.dtype.itemsize * 8 - 1
        fits = (count >= 0) & (count <= most)
        count = fits.pick(count, most)
        if is_left or not x.dtype.is_signed:
            return fits.pick(x << count if is_left else x >> count, 0)
        return x >> count

    return shift


def _skipping_nan(choose: _Function) -> _Function:
    return lambda x, y: choose(x.isnan().pick(y, x), y.isnan().pick(x, y))


def _libm(name: str) -> _Function:
    return lambda x, *others: x.libm(name, *others)


def _softplus(x: Element, beta: Operand = 1, threshold: Operand = 20) -> Element:
    scaled = x * beta
    return (scaled > threshold).pick(x, functions.exp(scaled).libm("log1p") / beta)


_IN_LIBM = (
    "acos acosh asin asinh atan atan2 atanh cos cosh erfc exp2 expm1 hypot lgamma log log10 log1p "
    "log2 sin sinh tan"
)
# Every argument of these is an operand, and is first converted to the result's type.
_CHEAP: dict[str, _Function] = {
    "abs": abs,
    "neg": operator.neg,
    "sign": _sign,
    "sgn": _sign,
    "mul": operator.mul,
    "maximum": Element.maximum,
    "minimum": Element.minimum,
    "fmax": _skipping_nan(Element.maximum),
    "fmin": _skipping_nan(Element.minimum),
    "clamp_min": Element.maximum,
    "clamp_max": Element.minimum,
    "relu": lambda x: x.maximum(0),
    "hardtanh": lambda x, low=-1, high=1: x.clamp(low, high),
    "leaky_relu": lambda x, slope=0.01: (x > 0).pick(x, x * slope),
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
    "bitwise_left_shift": _shift(is_left=True),
    "bitwise_right_shift": _shift(is_left=False),
    "__lshift__": _shift(is_left=True),
    "__rshift__": _shift(is_left=False),
}
_DEAR: dict[str, _Function] = {
    "exp": functions.exp,
    "erf": functions.erf,
    "tanh": functions.tanh,
    "sigmoid": functions.sigmoid,
    "silu": lambda x: x / (1 + functions.exp(-x)),
    "softplus": _softplus,
    **{name: _libm(name) for name in _IN_LIBM.split()},
}
_COMPARISONS: dict[str, _Function] = {
    "eq": Element.equals,
    "ne": lambda x, y: ~x.equals(y),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}


def _elementwise(function: _Function, cost: int) -> Callable[..., Value]:
    return lambda method, out, *operands: method.map(function, operands, out.dtype, cost=cost)


def _comparison(function: _Function) -> Callable[..., Value]:
    def lower(method: Method, out: Result, x: Any, y: Any) -> Value:
        common = torch.result_type(_example(x), _example(y))
        common = torch.uint8 if common is torch.bool else common
        return method.map(function, [x, y], torch.bool, inputs_as=[common] * 2)

    return lower


def _example(operand: Any) -> Any:
    """Something that takes the same part in type promotion."""
    if isinstance(operand, Value):
        return torch.empty([1] * operand.rank, dtype=operand.dtype)
    if isinstance(operand, sympy.Basic):
        return 1 if operand.is_integer else 1.0
    return operand


for _table, _cost in ((_CHEAP, 1), (_DEAR, DEAR)):
    for _name, _function in _table.items():
        _operators = [getattr(space, _name) for space in (aten, prims) if hasattr(space, _name)]
        lowers(*_operators, pointwise=True)(_elementwise(_function, _cost))
for _name, _function in _COMPARISONS.items():
    lowers(getattr(aten, _name), getattr(prims, _name), pointwise=True)(_comparison(_function))
lowers(aten.round.default, prims.round, pointwise=True)(_elementwise(_rounding("roundeven"), 1))


def _scaled(method: Method, out: Result, combine: _Function, x: Any, y: Any, alpha: Any) -> Value:
    # Unlike a product, a sum first rounds its operands to a half type.
    if alpha == 1:
        return method.map(combine, [x, y], out.dtype, inputs_as=[out.dtype] * 2)
    operands, types = [x, y, alpha], [out.dtype] * 3
    return method.map(lambda x, y, by: combine(x, y * by), operands, out.dtype, inputs_as=types)


@lowers(aten.add, prims.add, pointwise=True)
def _add(method: Method, out: Result, x: Any, y: Any, alpha: Any = 1) -> Value:
    return _scaled(method, out, operator.add, x, y, alpha)


@lowers(aten.sub, prims.sub, pointwise=True)
def _sub(method: Method, out: Result, x: Any, y: Any, alpha: Any = 1) -> Value:
    return _scaled(method, out, operator.sub, x, y, alpha)


def _dividing(method: Method, out: Result, function: _Function, x: Any, y: Any) -> Value:
    """`function` gets the dividend, the quotient towards zero, the remainder and the divisor."""
    if out.dtype.is_floating_point:

        def of_floats(x: Element, y: Element) -> Element:
            return function(x, (x / y).intrinsic("trunc"), x % y, y)

        return method.map(of_floats, [x, y], out.dtype, inputs_as=[out.dtype] * 2, cost=DEAR)

    def of_integers(x: Element, y: Element) -> Element:
        # The CPU traps on 0, and on the lowest integer over -1.
        negates = y.equals(-1) if y.dtype.is_signed else y < 0
        safe = (negates | y.equals(0)).pick(1, y)
        return function(x, negates.pick(-x, x / safe), x % safe, y)

    if not isinstance(y, int) or y == 0:
        y = method.cheap(y) if isinstance(y, Value) else y
        nonzero = method.map(lambda y: ~y.equals(0), [y], torch.bool, inputs_as=[out.dtype])
        method.require(nonzero, "an integer is divided by zero")
    return method.map(of_integers, [x, y], out.dtype, cost=DEAR)


def _overshoots(rest: Element, y: Element) -> Element:
    return ~rest.equals(0) & ((rest < 0) ^ (y < 0))


def _floor_divide(x: Element, truncated: Element, rest: Element, y: Element) -> Element:
    if x.dtype.is_floating_point:
        # As in Python: x / y may round up to an integer that the true ratio falls short of.
        truncated = y.equals(0).pick(x / y, ((x - rest) / y).intrinsic("roundeven"))
        return (_overshoots(rest, y) & ~y.equals(0)).pick(truncated - 1, truncated)
    return _overshoots(rest, y).pick(truncated - 1, truncated)


@lowers(aten.div, pointwise=True)
def _div(method: Method, out: Result, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if not rounding_mode:
        return method.map(operator.truediv, [x, y], out.dtype)
    if rounding_mode == "floor":
        return _dividing(method, out, _floor_divide, x, y)
    return _dividing(method, out, lambda x, truncated, rest, y: truncated, x, y)


@lowers(aten.floor_divide, pointwise=True)
def _floor_division(method: Method, out: Result, x: Any, y: Any) -> Value:
    return _dividing(method, out, _floor_divide, x, y)


@lowers(aten.fmod, prims.fmod, pointwise=True)
def _fmod(method: Method, out: Result, x: Any, y: Any) -> Value:
    return _dividing(method, out, lambda x, truncated, rest, y: rest, x, y)


@lowers(aten.remainder, prims.remainder, pointwise=True)
def _remainder(method: Method, out: Result, x: Any, y: Any) -> Value:
    return _dividing(
        method, out, lambda x, _, rest, y: _overshoots(rest, y).pick(rest + y, rest), x, y
    )


@lowers(aten.pow, prims.pow, pointwise=True)
def _pow(method: Method, out: Result, x: Any, exponent: Any) -> Value:
    is_number = isinstance(exponent, int | float)
    if is_number and exponent in (1, 2, 3):
        factors = int(exponent)
        return method.map(lambda x: functools.reduce(operator.mul, [x] * factors), [x], out.dtype)
    if is_number and exponent in (0.5, -0.5, -1):
        name = {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[exponent]
        return method.map(_CHEAP[name], [x], out.dtype)
    power = _libm("pow") if out.dtype.is_floating_point else _integer_power
    return method.map(power, [x, exponent], out.dtype, inputs_as=[out.dtype] * 2, cost=DEAR)


def _integer_power(base: Element, exponent: Element) -> Element:
    result, square = base.like(1), base
    for bit in range(base.dtype.itemsize * 8 - base.dtype.is_signed):
        result = ((exponent >> bit) & 1).equals(1).pick(result * square, result)
        square = square * square
    return ((exponent < 0) & ~abs(base).equals(1)).pick(0, result)


@lowers(aten.clamp, pointwise=True)
def _clamp(method: Method, out: Result, x: Value, min: Any = None, max: Any = None) -> Value:
    for bound, limit in ((min, Element.maximum), (max, Element.minimum)):
        x = x if bound is None else method.map(limit, [x, bound], out.dtype)
    return x


@lowers(aten.gelu, pointwise=True)
def _gelu(method: Method, out: Result, x: Value, approximate: str = "none") -> Value:
    def gelu(x: Element) -> Element:
        if approximate == "tanh":
            return (
                x * 0.5 * (1 + functions.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))
            )
        return x * 0.5 * (1 + functions.erf(x * math.sqrt(0.5)))

    return method.map(gelu, [x], out.dtype, cost=DEAR)


@lowers(aten.where.self, prims.where, pointwise=True)
def _where(method: Method, out: Result, condition: Value, x: Any, y: Any) -> Value:
    types = [torch.bool, out.dtype, out.dtype]
    return method.map(Element.pick, [condition, x, y], out.dtype, inputs_as=types)


@lowers(aten.masked_fill, pointwise=True)
def _masked_fill(method: Method, out: Result, x: Value, mask: Value, value: Any) -> Value:
    return _where(method, out, mask, value, x)


@lowers(aten.isnan, pointwise=True)
def _isnan(method: Method, out: Result, x: Value) -> Value:
    return method.map(Element.isnan, [x], torch.bool, inputs_as=[computed_as(x.dtype)])


@lowers(aten.signbit, prims.signbit, pointwise=True)
def _signbit(method: Method, out: Result, x: Value) -> Value:
    def signbit(x: Element) -> Element:
        return x.bits_as(torch.int64) < 0

    return method.map(signbit, [x], torch.bool, inputs_as=[torch.float64])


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
