"""Lengths and positions, which are sympy expressions in the dims and in loop variables."""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import sympy
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy
from tvm import tirx

from torch_artifacts.signature import Dim
from torch_exporter.errors import ExportError

Size: TypeAlias = Any  # An int, or a sympy expression.
Index: TypeAlias = Sequence[Size]


def product(sizes: Iterable[Size]) -> Size:
    return plain(math.prod(sizes))


def plain(size: Size) -> Size:
    """An int where it can be one."""
    return int(size) if isinstance(size, sympy.Integer) else size


def is_fixed(*sizes: Size) -> bool:
    return all(isinstance(size, int | sympy.Integer) for size in sizes)


def same(first: Size, second: Size) -> bool:
    return bool(first == second or sympy.expand(first - second) == 0)


class Quotient(sympy.Function):  # type: ignore[misc]
    """Of numbers that are not negative, rounded down."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Size, divisor: Size) -> Size:
        if divisor == 1:
            return dividend
        return dividend // divisor if is_fixed(dividend, divisor) else None


def quotient(dividend: Size, divisor: Size) -> Size:
    return plain(Quotient(dividend, divisor))


def chunks(length: Size, chunk: Size) -> Size:
    """How many it takes to cover the length."""
    return quotient(length + chunk - 1, chunk)


class Ranges:
    """What values the dims' symbols take."""

    def __init__(self, symbols: Mapping[sympy.Symbol, Dim]) -> None:
        self.symbols = symbols

    def typical(self, size: Size) -> int:
        return self._at(size, lambda dim: dim.typical)

    def large(self, size: Size) -> int:
        return self._at(size, lambda dim: math.isqrt(dim.typical * dim.max))

    def largest(self, size: Size) -> int:
        return self._at(size, lambda dim: dim.max)

    def bound(self, size: Size) -> int:
        """Holds at every size, also for a length that shrinks as a dim grows."""
        if is_fixed(size):
            return int(size)
        ranges = {symbol: ValueRanges(dim.min, dim.max) for symbol, dim in self.symbols.items()}
        return int(bound_sympy(size.replace(Quotient, FloorDiv), ranges).upper)

    def may_be_zero(self, length: Size) -> bool:
        return self.bound(-length) >= 0

    def _at(self, size: Size, choose: Callable[[Dim], int]) -> int:
        if is_fixed(size):
            return int(size)
        values = {symbol: sympy.Integer(choose(dim)) for symbol, dim in self.symbols.items()}
        return int(size.xreplace(values))


def _as_float(value: Any) -> Any:
    return tirx.Cast(str(value.ty.dtype).replace("int", "float"), value)


def _libm(name: str) -> Callable[..., Any]:
    return lambda *values: tirx.call_pure_extern("float64", name, *map(_as_float, values))


def _rounded(name: str) -> Callable[[Any], Any]:
    return lambda value: tirx.Cast("int64", _libm(name)(value))


def _floor_divide(dividend: Any, divisor: Any) -> Any:
    truncated, rest = tirx.truncdiv(dividend, divisor), tirx.truncmod(dividend, divisor)
    return tirx.Select(rest * divisor < 0, truncated - 1, truncated)


def _floor_modulo(dividend: Any, divisor: Any) -> Any:
    return dividend - _floor_divide(dividend, divisor) * divisor


def _chained(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


# By class name. Most are torch's own sympy functions.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": _chained(operator.add),
    "Mul": _chained(operator.mul),
    "Max": _chained(tirx.max),
    "Min": _chained(tirx.min),
    "And": _chained(tirx.And),
    "Or": _chained(tirx.Or),
    "Not": tirx.Not,
    "Abs": lambda value: tirx.max(value, 0 - value),
    "Quotient": tirx.truncdiv,
    "FloorDiv": _floor_divide,
    "CleanDiv": _floor_divide,
    "Mod": _floor_modulo,
    "PythonMod": _floor_modulo,
    "ToFloat": _as_float,
    "IntTrueDiv": lambda first, second: _as_float(first) / _as_float(second),
    "FloatTrueDiv": lambda first, second: _as_float(first) / _as_float(second),
    "FloatPow": _libm("pow"),
    "OpaqueUnaryFn_sqrt": _libm("sqrt"),
    "TruncToInt": _rounded("trunc"),
    "FloorToInt": _rounded("floor"),
    "CeilToInt": _rounded("ceil"),
    "Equality": lambda first, second: first.equal(second),
    "Unequality": lambda first, second: tirx.Not(first.equal(second)),
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
}


def to_tir(size: Size, variable: Callable[[sympy.Symbol], Any]) -> Any:
    if is_fixed(size):
        return tirx.IntImm("int64", int(size))
    if size.is_Symbol:
        return variable(size)
    if size.is_Float:
        return tirx.FloatImm("float64", float(size))
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return _FUNCTIONS["Mul"](*[to_tir(size.base, variable)] * int(size.exp))
    function = _FUNCTIONS.get(type(size).__name__)
    if not function:
        raise ExportError(f"TVM cannot compute the size {size}. Pin the dims that it depends on.")
    return function(*(to_tir(each, variable) for each in size.args))
