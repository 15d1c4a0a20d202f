"""Arithmetic on one number or on one vector of numbers, with PyTorch's meaning.

Nodes are made directly, since TVM's own operators fold `x * 0` to 0 and so lose NaN.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import torch
from tvm import tirx

from torch_artifacts.signature import dtype_name
from torch_exporter.backends.tvm.layout import stored_as

Operand: TypeAlias = "Element | float"


class Block(Protocol):
    wrapping_type: str  # In which integers overflow safely.

    def intrinsic(self, name: str, *operands: Any) -> Any:
        """A float function that the hardware has, by LLVM's name for it."""

    def bind(self, expr: Any, dtype: torch.dtype, lanes: int) -> "Element":
        """Computes `expr` once, here."""


def computed_as(dtype: torch.dtype) -> torch.dtype:
    """The half types are only stored."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def type_name(dtype: torch.dtype | str, lanes: int = 1) -> str:
    name = dtype if isinstance(dtype, str) else dtype_name(dtype)
    return name if lanes == 1 else f"{name}x{lanes}"


def literal(block: Block, value: float, dtype: torch.dtype) -> "Element":
    held = computed_as(dtype)
    if dtype.is_floating_point:
        rounded = torch.tensor(value, dtype=torch.float64).to(dtype).item()
        return Element(block, tirx.FloatImm(type_name(held), rounded), held)
    wrapped = torch.tensor(value).to(dtype).item()
    return Element(block, tirx.IntImm(type_name(held), int(wrapped)), held)


class Element:
    """A scalar joins a vector in every lane. A Python number takes the other operand's type."""

    def __init__(self, block: Block, expr: Any, dtype: torch.dtype, lanes: int = 1) -> None:
        self.block, self.expr, self.dtype, self.lanes = block, expr, dtype, lanes

    def spread(self, lanes: int) -> Any:
        assert self.lanes in (1, lanes)
        return self.expr if self.lanes == lanes else tirx.Broadcast(self.expr, lanes)

    def like(self, other: Operand) -> "Element":
        return other if isinstance(other, Element) else literal(self.block, other, self.dtype)

    def _apply(
        self, make: Callable[..., Any], *others: Operand, dtype: torch.dtype | None = None
    ) -> "Element":
        operands = [self, *map(self.like, others)]
        lanes = max(each.lanes for each in operands)
        expr = make(*(each.spread(lanes) for each in operands))
        return self.block.bind(expr, dtype or self.dtype, lanes)

    def _wrapping(self, make: Callable[..., Any], other: Operand) -> "Element":
        """Compilers assume no overflow, but hashes rely on it. They narrow this again."""
        if self.dtype.is_floating_point:
            return self._apply(make, other)
        other = self.like(other)
        lanes = max(self.lanes, other.lanes)
        safe = type_name(self.block.wrapping_type, lanes)
        wide = [tirx.Cast(safe, each.spread(lanes)) for each in (self, other)]
        narrow = tirx.Cast(type_name(self.dtype, lanes), make(*wide))
        return self.block.bind(narrow, self.dtype, lanes)

    def __add__(self, other: Operand) -> "Element":
        return self | other if self.dtype is torch.bool else self._wrapping(tirx.Add, other)

    def __sub__(self, other: Operand) -> "Element":
        return self._wrapping(tirx.Sub, other)

    def __mul__(self, other: Operand) -> "Element":
        return self & other if self.dtype is torch.bool else self._wrapping(tirx.Mul, other)

    def __truediv__(self, other: Operand) -> "Element":
        """Integers round towards zero."""
        # TVM refuses a constant 0, so it must not see that the divisor is one.
        return self._apply(tirx.Div, self.like(other)._apply(lambda divisor: divisor))

    def __mod__(self, other: Operand) -> "Element":
        """Has the sign of the dividend, as in C."""
        if self.dtype.is_floating_point:
            return self.libm("fmod", other)
        return self._apply(tirx.Mod, other)

    def __radd__(self, other: float) -> "Element":
        return self + other

    def __rsub__(self, other: float) -> "Element":
        return self.like(other) - self

    def __rmul__(self, other: float) -> "Element":
        return self * other

    def __rtruediv__(self, other: float) -> "Element":
        return self.like(other) / self

    def __neg__(self) -> "Element":
        return self * -1

    def __abs__(self) -> "Element":
        return (
            self.intrinsic("fabs") if self.dtype.is_floating_point else (self < 0).pick(-self, self)
        )

    def __lt__(self, other: Operand) -> "Element":
        return self._apply(tirx.LT, other, dtype=torch.bool)

    def __le__(self, other: Operand) -> "Element":
        return self._apply(tirx.LE, other, dtype=torch.bool)

    def __gt__(self, other: Operand) -> "Element":
        return self._apply(tirx.GT, other, dtype=torch.bool)

    def __ge__(self, other: Operand) -> "Element":
        return self._apply(tirx.GE, other, dtype=torch.bool)

    def equals(self, other: Operand) -> "Element":
        if self.dtype is torch.bool:
            # TVM would compare these as floats.
            return self.to(torch.uint8).equals(self.like(other).to(torch.uint8))
        return self._apply(tirx.EQ, other, dtype=torch.bool)

    def __and__(self, other: Operand) -> "Element":
        return self._apply(tirx.And if self.dtype is torch.bool else tirx.bitwise_and, other)

    def __or__(self, other: Operand) -> "Element":
        return self._apply(tirx.Or if self.dtype is torch.bool else tirx.bitwise_or, other)

    def __xor__(self, other: Operand) -> "Element":
        if self.dtype is torch.bool:
            return ~self.equals(other)
        return self._apply(tirx.bitwise_xor, other)

    def __invert__(self) -> "Element":
        return self._apply(tirx.Not if self.dtype is torch.bool else tirx.bitwise_not)

    def __lshift__(self, other: Operand) -> "Element":
        return self._apply(tirx.shift_left, other)

    def __rshift__(self, other: Operand) -> "Element":
        return self._apply(tirx.shift_right, other)

    def __bool__(self) -> bool:
        raise TypeError("an element has no value until the kernel runs")

    def pick(self, if_true: Operand, if_false: Operand) -> "Element":
        typed = if_true if isinstance(if_true, Element) else if_false
        assert isinstance(typed, Element)
        return self._apply(
            tirx.Select, typed.like(if_true), typed.like(if_false), dtype=typed.dtype
        )

    def isnan(self) -> "Element":
        if not self.dtype.is_floating_point:
            return literal(self.block, False, torch.bool)
        return self._apply(tirx.isnan, dtype=torch.bool)

    def maximum(self, other: Operand) -> "Element":
        """NaN if either is."""
        if self.dtype is torch.bool:
            return self | other
        return self._unless_nan(other, (self < other).pick(other, self))

    def minimum(self, other: Operand) -> "Element":
        if self.dtype is torch.bool:
            return self & other
        return self._unless_nan(other, (self > other).pick(other, self))

    def _unless_nan(self, other: Operand, result: "Element") -> "Element":
        may_be_nan = isinstance(other, Element) or math.isnan(other)
        if self.dtype.is_floating_point and may_be_nan:
            return self.like(other).isnan().pick(other, result)
        return result

    def clamp(self, low: Operand, high: Operand) -> "Element":
        return self.maximum(low).minimum(high)

    def intrinsic(self, name: str, *others: Operand) -> "Element":
        return self._apply(functools.partial(self.block.intrinsic, name), *others)

    def times_plus(self, factor: Operand, addend: Operand) -> "Element":
        if self.dtype.is_floating_point:
            return self.intrinsic("fmuladd", factor, addend)
        return self * factor + addend

    def libm(self, function: str, *others: Operand) -> "Element":
        """Calls the C library for each lane."""
        name = function + ("f" if self.dtype is torch.float32 else "")
        operands = [self, *map(self.like, others)]
        lanes = max(each.lanes for each in operands)
        calls = [
            tirx.call_pure_extern(
                type_name(self.dtype), name, *(each.take([lane]).expr for each in operands)
            )
            for lane in range(lanes)
        ]
        joined = calls[0] if lanes == 1 else tirx.Shuffle(calls, _positions(range(lanes)))
        return self.block.bind(joined, self.dtype, lanes)

    def take(self, lanes: Any) -> "Element":
        if self.lanes == 1:
            return self
        # TVM wants at least as many lanes to choose from as are chosen.
        sources = [self.expr] * math.ceil(len(lanes) / self.lanes)
        return self.block.bind(tirx.Shuffle(sources, _positions(lanes)), self.dtype, len(lanes))

    def across_lanes(self, combine: Callable[["Element", "Element"], "Element"]) -> "Element":
        """The number of lanes must be a power of two."""
        if self.lanes == 1:
            return self
        half = self.lanes // 2
        halves = self.take(range(half)), self.take(range(half, self.lanes))
        return combine(*halves).across_lanes(combine)

    def bits_as(self, dtype: torch.dtype) -> "Element":
        name = type_name(dtype, self.lanes)
        held = self._apply(lambda expr: expr)  # CUDA takes its address, which a literal lacks.
        return held._apply(lambda expr: tirx.reinterpret(name, expr), dtype=dtype)

    def to(self, dtype: torch.dtype) -> "Element":
        """A half type is rounded to, and then held as float32."""
        if dtype is self.dtype:
            return self
        if dtype is not computed_as(dtype):
            return self.to(torch.float32).packed(dtype).unpacked(dtype)
        if dtype is torch.bool:
            return ~self.equals(0)
        if self.dtype is torch.bool:
            return self.pick(literal(self.block, 1, dtype), 0)
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            # LLVM leaves NaN and overflow undefined. This is what x86, and so PyTorch, gives.
            wide = torch.int32 if dtype is torch.int32 else torch.int64
            lowest = torch.iinfo(wide).min
            return (abs(self) < -lowest).pick(self, lowest)._cast(wide).to(dtype)
        return self._cast(dtype)

    def _cast(self, dtype: torch.dtype) -> "Element":
        name = type_name(dtype, self.lanes)
        return self._apply(lambda expr: tirx.Cast(name, expr), dtype=dtype)

    def packed(self, dtype: torch.dtype) -> "Element":
        """As a buffer of `dtype` holds it."""
        value = self.to(computed_as(dtype))
        if dtype is torch.bfloat16:
            bits = value.bits_as(torch.int32)
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return value.isnan().pick(0x7FC0, nearest_even).to(torch.int16)
        return value._cast(dtype) if dtype is torch.float16 else value.to(stored_as(dtype))

    def unpacked(self, dtype: torch.dtype) -> "Element":
        if dtype is torch.bfloat16:
            return (self.to(torch.int32) << 16).bits_as(torch.float32)
        return self.to(computed_as(dtype))


def _positions(lanes: Any) -> list[Any]:
    return [tirx.IntImm("int32", lane) for lane in lanes]
