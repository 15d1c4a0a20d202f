"""Lengths and indices, which are ints or sympy expressions in the dims and in loop variables."""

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
from torch_kernels.errors import KernelError

Size: TypeAlias = Any  # An int, or a sympy expression.
Index: TypeAlias = Sequence[Size]
UNBOUNDED = 2**31  # Stands for the bound of a data-dependent number that has none.


def prod(sizes: Iterable[Size]) -> Size:
    return try_int(math.prod(sizes))


def try_int(size: Size) -> Size:
    """Returns a constant size as an int, and any other unchanged."""
    return int(size) if isinstance(size, sympy.Integer) else size


def is_static(*sizes: Size) -> bool:
    return all(isinstance(size, int | sympy.Integer) for size in sizes)


def symbols_in(*sizes: Size) -> list[sympy.Symbol]:
    return sorted(
        {x for size in sizes if isinstance(size, sympy.Basic) for x in size.free_symbols}, key=str
    )


def equal(first: Size, second: Size) -> bool:
    return bool(first == second or sympy.expand(first - second) == 0)


class Quotient(sympy.Function):  # type: ignore[misc]
    """Floor division of numbers that are not negative, which needs no fix-up for the sign."""

    is_integer = True

    @classmethod
    def eval(cls, dividend: Size, divisor: Size) -> Size:
        if divisor == 1:
            return dividend
        return dividend // divisor if is_static(dividend, divisor) else None


def quotient(dividend: Size, divisor: Size) -> Size:
    return try_int(Quotient(dividend, divisor))


def ceil_div(length: Size, chunk: Size) -> Size:
    return quotient(length + chunk - 1, chunk)


def offset_in(shape: Sequence[Size], index: Index) -> Size:
    """Returns the offset of an element in a row-major array."""
    return sum(position * prod(shape[axis + 1 :]) for axis, position in enumerate(index))


def index_from(rank: int, axes: Sequence[int], positions: Sequence[Size]) -> list[Size]:
    """Returns the index that has these positions on these axes, and 0 on the others."""
    by_axis = dict(zip(axes, positions, strict=True))
    return [by_axis.get(axis, 0) for axis in range(rank)]


def replaced(items: Sequence[Size], axis: int, item: Size) -> list[Size]:
    """Returns a copy of a shape or an index, with `item` on that axis."""
    return [*items[:axis], item, *items[axis + 1 :]]


def broadcast_shape(shapes: Sequence[Sequence[Size]]) -> tuple[Size, ...]:
    rank = max(map(len, shapes), default=0)
    padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    return tuple(
        functools.reduce(lambda first, second: second if first == 1 else first, lengths)
        for lengths in zip(*padded, strict=True)
    )


class Ranges:
    """Evaluates symbolic sizes, given the range of each dim and of each data-dependent number."""

    def __init__(self, symbols: Mapping[sympy.Symbol, Dim]) -> None:
        self.symbols = dict(symbols)
        self.data_dependent: set[sympy.Symbol] = set()

    def depends_on_data(self, *sizes: Size) -> bool:
        return not self.data_dependent.isdisjoint(symbols_in(*sizes))

    def typical(self, size: Size) -> int:
        return self._at(size, lambda dim: dim.typical)

    def large(self, size: Size) -> int:
        """Returns the size with each dim between its typical and largest value, for heuristics."""
        return self._at(size, lambda dim: math.isqrt(abs(dim.typical * dim.max)))

    def largest(self, size: Size) -> int:
        """Returns the size with each dim at its maximum."""
        return self._at(size, lambda dim: dim.max)

    def upper_bound(self, size: Size) -> int:
        """Returns a bound for all values of the dims, even if the size shrinks as a dim grows."""
        if is_static(size):
            return int(size)
        ranges = {symbol: ValueRanges(dim.min, dim.max) for symbol, dim in self.symbols.items()}
        upper = bound_sympy(size.replace(Quotient, FloorDiv), ranges).upper
        # Interval arithmetic finds no bound if it cannot rule out a divisor of 0.
        return int(upper) if isinstance(upper, sympy.Integer | sympy.Float) else UNBOUNDED

    def may_be_zero(self, length: Size) -> bool:
        return self.upper_bound(-length) >= 0

    def _at(self, size: Size, choose: Callable[[Dim], int]) -> int:
        if is_static(size):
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
    # A shift names the dividend once, so sizes do not grow exponentially with each strided layer.
    is_integer = "int" in str(dividend.ty.dtype) and isinstance(divisor, tirx.IntImm)
    if is_integer and divisor.value > 0 and divisor.value.bit_count() == 1:
        return dividend >> (divisor.value.bit_length() - 1)
    truncated, rest = tirx.truncdiv(dividend, divisor), tirx.truncmod(dividend, divisor)
    return tirx.Select(rest * divisor < 0, truncated - 1, truncated)


def _floor_modulo(dividend: Any, divisor: Any) -> Any:
    return dividend - _floor_divide(dividend, divisor) * divisor


def _chained(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


# The TIR for each sympy function, by class name. Most of them are torch's own.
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
    "Pow": _libm("pow"),
    "PowByNatural": lambda *values: tirx.Cast("int64", _libm("pow")(*values)),
    "RoundToInt": _rounded("rint"),
    "TruncToFloat": _libm("trunc"),
    **{
        f"OpaqueUnaryFn_{name}": _libm(name)
        for name in ["cos", "exp", "log", "log2", "sin", "tanh"]
    },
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
    """Translates a size to TIR, TVM's loop-level IR. `variable` translates each symbol."""
    if is_static(size):
        return tirx.IntImm("int64", int(size))
    if size.is_Symbol:
        # Relax passes only integers between kernels, so a float travels as its bits.
        return variable(size) if size.is_integer else tirx.reinterpret("float64", variable(size))
    if size is sympy.true or size is sympy.false:
        return tirx.IntImm("bool", bool(size))
    if size.is_Rational:
        return tirx.FloatImm("float64", float(size))
    if size.is_Float:
        return tirx.FloatImm("float64", float(size))
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return _FUNCTIONS["Mul"](*[to_tir(size.base, variable)] * int(size.exp))
    function = _FUNCTIONS.get(type(size).__name__)
    if not function:
        raise KernelError(f"TVM cannot compute the size {size}. Pin the dims that it depends on.")
    operands = [to_tir(each, variable) for each in size.args]
    if any("float" in str(each.ty.dtype) for each in operands):
        operands = list(map(_as_float, operands))
    return function(*operands)
