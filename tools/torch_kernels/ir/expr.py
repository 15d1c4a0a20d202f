"""Scalar and SIMD expressions within a kernel, with PyTorch's semantics.

TIR nodes are built directly, since TVM's own operators fold `x * 0` to 0 and so lose NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from tvm import tirx

from torch_artifacts.signature import dtype_name
from torch_kernels.dtypes import compute_dtype, storage_dtype

if TYPE_CHECKING:
    from torch_kernels.ir.kernel import Kernel

Operand: TypeAlias = "Expr | float"


def type_name(dtype: torch.dtype | str, lanes: int = 1) -> str:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    return name if lanes == 1 else f"{name}x{lanes}"


def literal(kernel: "Kernel", value: float, dtype: torch.dtype) -> "Expr":
    held = compute_dtype(dtype)
    if dtype.is_floating_point:
        rounded = torch.tensor(value, dtype=torch.float64).to(dtype).item()
        return Expr(kernel, tirx.FloatImm(type_name(held), rounded), held)
    wrapped = torch.tensor(value).to(dtype).item()
    return Expr(kernel, tirx.IntImm(type_name(held), int(wrapped)), held)


class Expr:
    """A scalar or a vector. Scalars broadcast. A Python number takes the other operand's dtype."""

    def __init__(self, kernel: "Kernel", expr: Any, dtype: torch.dtype, lanes: int = 1) -> None:
        self.kernel, self.tir, self.dtype, self.lanes = kernel, expr, dtype, lanes

    def broadcast(self, lanes: int) -> Any:
        assert self.lanes in (1, lanes)
        return self.tir if self.lanes == lanes else tirx.Broadcast(self.tir, lanes)

    def coerce(self, other: Operand) -> "Expr":
        """Returns `other` as an expression. A Python number gets this one's dtype."""
        return other if isinstance(other, Expr) else literal(self.kernel, other, self.dtype)

    def _apply(
        self, make: Callable[..., Any], *others: Operand, dtype: torch.dtype | None = None
    ) -> "Expr":
        operands = [self, *map(self.coerce, others)]
        lanes = max(each.lanes for each in operands)
        expr = make(*(each.broadcast(lanes) for each in operands))
        return self.kernel.bind(expr, dtype or self.dtype, lanes)

    def _wrapping(self, make: Callable[..., Any], other: Operand) -> "Expr":
        """Applies arithmetic that wraps, as hashes need. Compilers assume no signed overflow."""
        if self.dtype.is_floating_point:
            return self._apply(make, other)
        other = self.coerce(other)
        lanes = max(self.lanes, other.lanes)
        safe = type_name(self.kernel.wrapping_type, lanes)
        wide = [tirx.Cast(safe, each.broadcast(lanes)) for each in (self, other)]
        narrow = tirx.Cast(type_name(self.dtype, lanes), make(*wide))
        return self.kernel.bind(narrow, self.dtype, lanes)

    def __add__(self, other: Operand) -> "Expr":
        return self | other if self.dtype is torch.bool else self._wrapping(tirx.Add, other)

    def __sub__(self, other: Operand) -> "Expr":
        return self._wrapping(tirx.Sub, other)

    def __mul__(self, other: Operand) -> "Expr":
        return self & other if self.dtype is torch.bool else self._wrapping(tirx.Mul, other)

    def __truediv__(self, other: Operand) -> "Expr":
        """Divides. Integers round towards zero."""
        # TVM refuses a constant 0, so it must not see that the divisor is one.
        return self._apply(tirx.Div, self.coerce(other)._apply(lambda divisor: divisor))

    def __mod__(self, other: Operand) -> "Expr":
        """Returns the remainder with the sign of the dividend, as in C."""
        if self.dtype.is_floating_point:
            return self.libm("fmod", other)
        return self._apply(tirx.Mod, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> "Expr":
        return self.coerce(other) - self

    def __rtruediv__(self, other: float) -> "Expr":
        return self.coerce(other) / self

    def __neg__(self) -> "Expr":
        return self * -1

    def __abs__(self) -> "Expr":
        if self.dtype.is_floating_point:
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self)

    def __lt__(self, other: Operand) -> "Expr":
        return self._apply(tirx.LT, other, dtype=torch.bool)

    def __le__(self, other: Operand) -> "Expr":
        return self._apply(tirx.LE, other, dtype=torch.bool)

    def __gt__(self, other: Operand) -> "Expr":
        return self._apply(tirx.GT, other, dtype=torch.bool)

    def __ge__(self, other: Operand) -> "Expr":
        return self._apply(tirx.GE, other, dtype=torch.bool)

    def equals(self, other: Operand) -> "Expr":
        if self.dtype is torch.bool:
            # TVM would compare these as floats.
            return self.to(torch.uint8).equals(self.coerce(other).to(torch.uint8))
        return self._apply(tirx.EQ, other, dtype=torch.bool)

    def __and__(self, other: Operand) -> "Expr":
        return self._apply(tirx.And if self.dtype is torch.bool else tirx.bitwise_and, other)

    def __or__(self, other: Operand) -> "Expr":
        return self._apply(tirx.Or if self.dtype is torch.bool else tirx.bitwise_or, other)

    def __xor__(self, other: Operand) -> "Expr":
        if self.dtype is torch.bool:
            return ~self.equals(other)
        return self._apply(tirx.bitwise_xor, other)

    def __invert__(self) -> "Expr":
        return self._apply(tirx.Not if self.dtype is torch.bool else tirx.bitwise_not)

    def __lshift__(self, other: Operand) -> "Expr":
        return self._apply(tirx.shift_left, other)

    def __rshift__(self, other: Operand) -> "Expr":
        return self._apply(tirx.shift_right, other)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value until the kernel runs")

    def select(self, if_true: Operand, if_false: Operand) -> "Expr":
        typed = if_true if isinstance(if_true, Expr) else if_false
        assert isinstance(typed, Expr)
        return self._apply(
            tirx.Select, typed.coerce(if_true), typed.coerce(if_false), dtype=typed.dtype
        )

    def isnan(self) -> "Expr":
        if not self.dtype.is_floating_point:
            return literal(self.kernel, False, torch.bool)
        return self._apply(tirx.isnan, dtype=torch.bool)

    def maximum(self, other: Operand) -> "Expr":
        """Returns the larger operand, or NaN if either is NaN."""
        if self.dtype is torch.bool:
            return self | other
        return self._unless_nan(other, (self < other).select(other, self))

    def minimum(self, other: Operand) -> "Expr":
        if self.dtype is torch.bool:
            return self & other
        return self._unless_nan(other, (self > other).select(other, self))

    def _unless_nan(self, other: Operand, result: "Expr") -> "Expr":
        may_be_nan = isinstance(other, Expr) or math.isnan(other)
        if self.dtype.is_floating_point and may_be_nan:
            return self.coerce(other).isnan().select(other, result)
        return result

    def clamp(self, low: Operand, high: Operand) -> "Expr":
        return self.maximum(low).minimum(high)

    def intrinsic(self, name: str, *others: Operand) -> "Expr":
        return self._apply(functools.partial(self.kernel.intrinsic, name), *others)

    def mul_add(self, factor: Operand, addend: Operand) -> "Expr":
        if self.dtype.is_floating_point:
            return self.intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def libm(self, function: str, *others: Operand) -> "Expr":
        """Calls the C library for each lane."""
        name = function + ("f" if self.dtype is torch.float32 else "")
        operands = [self, *map(self.coerce, others)]
        lanes = max(each.lanes for each in operands)
        calls = [
            tirx.call_pure_extern(
                type_name(self.dtype), name, *(each.shuffle([lane]).tir for each in operands)
            )
            for lane in range(lanes)
        ]
        joined = calls[0] if lanes == 1 else tirx.Shuffle(calls, _positions(range(lanes)))
        return self.kernel.bind(joined, self.dtype, lanes)

    def shuffle(self, lanes: Any, *more: "Expr") -> "Expr":
        """Returns a vector of the listed lanes. Those of `more` follow this vector's own."""
        if self.lanes == 1:
            return self
        # TVM wants at least as many lanes to choose from as are chosen.
        sources = [each.tir for each in (self, *more)] * math.ceil(len(lanes) / self.lanes)
        return self.kernel.bind(tirx.Shuffle(sources, _positions(lanes)), self.dtype, len(lanes))

    def reduce_lanes(self, combine: Callable[["Expr", "Expr"], "Expr"]) -> "Expr":
        """Reduces the vector to a scalar. The number of lanes must be a power of two."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        halves = self.shuffle(range(half)), self.shuffle(range(half, self.lanes))
        return combine(*halves).reduce_lanes(combine)

    def bitcast(self, dtype: torch.dtype) -> "Expr":
        name = type_name(dtype, self.lanes)
        held = self._apply(lambda expr: expr)  # CUDA takes its address, which a literal lacks.
        return held._apply(lambda expr: tirx.reinterpret(name, expr), dtype=dtype)

    def to(self, dtype: torch.dtype) -> "Expr":
        """Converts to `dtype`. For a half type, the result is rounded to it but held as float32."""
        if dtype is self.dtype:
            return self
        if dtype is not compute_dtype(dtype):
            return self.to(torch.float32).to_storage(dtype).from_storage(dtype)
        if dtype is torch.bool:
            return ~self.equals(0)
        if self.dtype is torch.bool:
            return self.select(literal(self.kernel, 1, dtype), 0)
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            # LLVM leaves NaN and overflow undefined. This is what x86, and so PyTorch, gives.
            wide = torch.int32 if dtype is torch.int32 else torch.int64
            lowest = torch.iinfo(wide).min
            return (abs(self) < -lowest).select(self, lowest)._cast(wide).to(dtype)
        return self._cast(dtype)

    def _cast(self, dtype: torch.dtype) -> "Expr":
        name = type_name(dtype, self.lanes)
        return self._apply(lambda expr: tirx.Cast(name, expr), dtype=dtype)

    def to_storage(self, dtype: torch.dtype) -> "Expr":
        """Converts to the bits that a buffer of `dtype` holds."""
        value = self.to(compute_dtype(dtype))
        if dtype is torch.bfloat16:
            bits = value.bitcast(torch.int32)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return value.isnan().select(0x7FC0, nearest_even).to(torch.int16)
        return value._cast(dtype) if dtype is torch.float16 else value.to(storage_dtype(dtype))

    def from_storage(self, dtype: torch.dtype) -> "Expr":
        if dtype is torch.bfloat16:
            return (self.to(torch.int32) << 16).bitcast(torch.float32)
        return self.to(compute_dtype(dtype))


def _positions(lanes: Any) -> list[Any]:
    return [tirx.IntImm("int32", lane) for lane in lanes]
