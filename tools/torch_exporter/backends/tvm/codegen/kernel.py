"""Writes one TIR function, a statement at a time, with its vectors and threads spelt out."""

import contextlib
import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
import tvm
from tvm import tirx

from torch_exporter.backends.tvm.codegen.elements import (
    Element,
    computed_as,
    literal,
    type_name,
)
from torch_exporter.backends.tvm.codegen.sizes import (
    Index,
    Ranges,
    Size,
    is_fixed,
    plain,
    product,
    quotient,
    to_tir,
)
from torch_exporter.backends.tvm.layout import stored_as

# In operations on single numbers. Below it, handing work to other threads costs more than it saves.
_WORTH_THREADS = 2**16
_WIDEST_SHUFFLED_STRIDE = 4
_MOST_BYTES_ON_STACK = 2**13
# Without it, the runtime is asked for the memory.
_ON_STACK = {"disable_lower_builtin": tirx.IntImm("int32", 1)}
IS_KERNEL = "is_kernel"  # An attribute of our functions.


@dataclasses.dataclass(eq=False)
class Buffer:
    """Flat memory: an argument, a weight, a kernel's result, or scratch space within a kernel."""

    dtype: torch.dtype
    length: Size


class Kernel:
    wrapping_type = "int128"
    scratch_scope = "global"

    def __init__(self, ranges: Ranges, lanes: int) -> None:
        self.ranges = ranges
        self.lanes = lanes  # Of float32, in a register.
        self.parameters: dict[Buffer | sympy.Symbol, Any] = {}
        # What has been computed in this scope and those around it.
        self.known: ChainMap[Hashable, Element] = ChainMap()
        self.workspaces: list[Buffer] = []  # More outputs, which only this kernel reads.
        self._scopes: list[list[Any]] = [[]]
        self._scratch: dict[Buffer, Any] = {}
        self._symbols: dict[sympy.Symbol, Element] = {}
        self._lane_numbers: set[sympy.Symbol] = set()
        self._names = itertools.count()

    def function(self, outputs: Sequence[Buffer]) -> tuple[Any, list[Buffer | sympy.Symbol]]:
        """The function, and what to pass before its outputs."""
        inputs = [each for each in self.parameters if each not in outputs]
        parameters = [self.parameters[each] for each in inputs] + list(map(self._tir, outputs))
        function = tirx.PrimFunc(parameters, _sequence(self._scopes[0]))
        return function.with_attr({"tirx.noalias": True, IS_KERNEL: True}), inputs

    def intrinsic(self, name: str, *operands: Any) -> Any:
        return tirx.call_llvm_pure_intrin(str(operands[0].ty.dtype), f"llvm.{name}", *operands)

    def bind(self, expr: Any, dtype: torch.dtype, lanes: int) -> Element:
        # Not tirx.Bind: TVM analyses each of those, which fails on vector masks. LLVM turns
        # these cells into registers. TVM allots a bit for each truth value, but stores a byte.
        room = 8 if dtype is torch.bool else 1
        cell = tirx.decl_buffer([room], type_name(dtype, lanes), "v", scope="local", layout=None)
        self._scopes[-1] += [tirx.AllocBuffer(cell, _ON_STACK), tirx.BufferStore(cell, expr, [0])]
        return Element(self, tirx.BufferLoad(cell, [0]), dtype, lanes)

    def number(self, value: Any, dtype: torch.dtype = torch.int64) -> Element:
        """A Python number or a sympy expression."""
        value = plain(value)
        if isinstance(value, bool | int | float):
            return literal(self, value, dtype)
        expr = to_tir(value, self._variable)
        name, _, lanes = str(expr.ty.dtype).partition("x")
        return self.bind(expr, getattr(torch, name), int(lanes or 1)).to(dtype)

    def position(self, element: Element) -> Size:
        """Lets a computed integer be part of an index."""
        symbol = sympy.Symbol(f"i{next(self._names)}", integer=True)
        self._symbols[symbol] = element.to(torch.int64)
        return symbol

    def within(self, position: Size, length: Size) -> Size:
        """The nearest position that an axis of that length has, or 0 if it has none."""
        return self.position(self.number(position).minimum(self.number(length - 1)).maximum(0))

    def _variable(self, symbol: sympy.Symbol) -> Any:
        if symbol in self._symbols:
            return self._symbols[symbol].expr
        return self.parameters.setdefault(symbol, tirx.Var("size", "int64"))

    def _tir(self, buffer: Buffer) -> Any:
        if buffer in self._scratch:
            return self._scratch[buffer]
        if buffer not in self.parameters:
            self.parameters[buffer] = _declare(buffer, tirx.Var("length", "int64"))
        return self.parameters[buffer]

    def scratch(self, dtype: torch.dtype, length: Size) -> Buffer:
        """Lives to the end of this scope. Small ones end up in registers."""
        buffer = Buffer(dtype, length)
        self._scratch[buffer] = _declare(buffer, to_tir(length, self._variable), self.scratch_scope)
        is_small = is_fixed(length) and 0 < length * dtype.itemsize <= _MOST_BYTES_ON_STACK
        place = _ON_STACK if is_small else {}
        self._scopes[-1].append(tirx.AllocBuffer(self._scratch[buffer], place))
        return buffer

    def _ramp(self, offset: Size) -> tuple[Size, Size, int] | None:
        """The start, stride and number of lanes, if the lanes are evenly spaced."""
        symbols = () if is_fixed(offset) else offset.free_symbols & self._symbols.keys()
        vectors = [symbol for symbol in symbols if self._symbols[symbol].lanes > 1]
        if len(vectors) != 1 or vectors[0] not in self._lane_numbers:
            return None
        start, second = (offset.xreplace({vectors[0]: sympy.Integer(lane)}) for lane in (0, 1))
        return start, plain(sympy.expand(second - start)), self._symbols[vectors[0]].lanes

    def _address(self, offset: Size) -> tuple[Any, int]:
        if ramp := self._ramp(offset):
            start, stride, lanes = ramp
            return tirx.Ramp(
                *(to_tir(each, self._variable) for each in (start, stride)), lanes
            ), lanes
        element = self.number(offset)
        return element.expr, element.lanes

    def load(self, buffer: Buffer, offset: Size) -> Element:
        start, stride, lanes = self._ramp(offset) or (0, 1, 1)
        if is_fixed(stride) and 1 < stride <= _WIDEST_SHUFFLED_STRIDE and lanes <= self.lanes:
            # One wide load and a shuffle are faster than a load for each lane.
            span = (lanes - 1) * stride + 1
            return self.load(buffer, start + self.lane(span)).take(range(0, span, stride))
        address, lanes = self._address(offset)
        loaded = tirx.BufferLoad(self._tir(buffer), [address])
        return self.bind(loaded, stored_as(buffer.dtype), lanes).unpacked(buffer.dtype)

    def store(self, buffer: Buffer, offset: Size, element: Element) -> None:
        address, lanes = self._address(offset)
        value = element.packed(buffer.dtype).spread(lanes)
        self._scopes[-1].append(tirx.BufferStore(self._tir(buffer), value, [address]))

    def prefetch(self, buffer: Buffer, offset: Size) -> None:
        """Into the second-level cache. An offset past the end does no harm."""
        place = tirx.BufferLoad(self._tir(buffer), [self._address(offset)[0]])
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(place), 0, 2, 1)
        self._scopes[-1].append(tirx.Evaluate(call))

    def require(self, condition: Element, message: str) -> None:
        """Fails the call with a ValueError. Not for use within threads."""
        kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
        self._scopes[-1].append(tirx.AssertStmt(condition.expr, kind, [text]))

    @contextlib.contextmanager
    def _scope(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._scopes.append([])
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        body = _sequence(self._scopes.pop())
        self._scopes[-1].append(wrap(body))

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """A function of its own, so that the code around it takes none of its registers."""
        name = tvm.ir.StringImm("tile")
        with self._scope(lambda body: tirx.AttrStmt(0, "compute_scope", name, body)):
            yield
        # Until its next statement TVM keeps that function's debug location, which LLVM refuses.
        self.bind(tirx.IntImm("int64", 0), torch.int64, 1)

    def when(self, condition: Element) -> contextlib.AbstractContextManager[None]:
        return self._scope(lambda body: tirx.IfThenElse(condition.expr, body, None))

    @contextlib.contextmanager
    def loop(self, count: Size, *, threads: bool = False) -> Iterator[Size]:
        if count == 1:
            yield 0
            return
        variable, extent = tirx.Var("i", "int64"), to_tir(count, self._variable)
        kind = tirx.ForKind.PARALLEL if threads else tirx.ForKind.SERIAL
        start = tirx.IntImm("int64", 0)
        with self._scope(lambda body: tirx.For(variable, start, extent, kind, body)):
            yield self.position(Element(self, variable, torch.int64))

    @contextlib.contextmanager
    def loops(self, counts: Sequence[Size]) -> Iterator[list[Size]]:
        with contextlib.ExitStack() as nest:
            yield [nest.enter_context(self.loop(count)) for count in counts]

    @contextlib.contextmanager
    def tasks(self, counts: Sequence[Size], work: Size) -> Iterator[list[Size]]:
        """Loops whose turns are independent. Each thread takes an unbroken run of them."""
        if self.ranges.large(work) < _WORTH_THREADS:
            with self.loops(counts) as index:
                yield index
            return
        # The innermost axes stay plain loops, once the others give enough tasks to share out.
        shared = len(counts)
        while shared > 1 and self.ranges.typical(product(counts[: shared - 1])) >= 48:
            shared -= 1
        with self.loop(product(counts[:shared]), threads=True) as task:
            outer = self.unravel(task, counts[:shared])
            with self.loops(counts[shared:]) as inner:
                yield [*outer, *inner]

    def unravel(self, flat: Size, shape: Sequence[Size]) -> list[Size]:
        index: list[Size] = []
        for axis in reversed(range(len(shape))):
            if product(shape[:axis]) == 1:
                return [*[0] * axis, flat, *index]
            rest = quotient(flat, shape[axis])
            rest = rest if shape[axis] == 1 else self.position(self.number(rest))
            index.insert(0, flat - rest * shape[axis])
            flat = rest
        return index

    def lane(self, lanes: int) -> Size:
        """0, 1, 2 and so on, side by side. Adding it to a position makes a vector of positions."""
        if lanes == 1:
            return 0
        symbol = sympy.Symbol(f"lane{lanes}", integer=True)
        numbers = tirx.Ramp(tirx.IntImm("int64", 0), tirx.IntImm("int64", 1), lanes)
        self._symbols[symbol] = Element(self, numbers, torch.int64, lanes)
        self._lane_numbers.add(symbol)
        return symbol

    def vectors(self, length: Size, lanes: int = 0) -> Iterator[tuple[Size, int]]:
        """Covers the length with whole vectors and then the rest: positions, and their lanes."""
        lanes = lanes or self.lanes
        whole = quotient(length, lanes)
        rest = plain(length - whole * lanes)
        if whole != 0:
            with self.loop(whole) as chunk:
                yield chunk * lanes + self.lane(lanes), lanes
        if not is_fixed(rest):
            with self.loop(rest) as position:
                yield whole * lanes + position, 1
        elif rest:
            yield whole * lanes + self.lane(rest), rest

    def at_most(self, size: Size, limit: Size) -> Size:
        if is_fixed(size, limit):
            return min(int(size), int(limit))
        return self.position(self.number(size).minimum(self.number(limit)))


class Variable:
    """An element that a loop updates."""

    def __init__(self, kernel: Kernel, dtype: torch.dtype, lanes: int, first: float) -> None:
        self._kernel, self._lanes = kernel, kernel.lane(lanes)
        self._buffer = kernel.scratch(computed_as(dtype), lanes)
        self.set(kernel.number(first, dtype))

    def get(self) -> Element:
        return self._kernel.load(self._buffer, self._lanes)

    def set(self, element: Element) -> None:
        self._kernel.store(self._buffer, self._lanes, element)


def offset_in(shape: Sequence[Size], index: Index) -> Size:
    """Of an element in a row-major array."""
    return sum(position * product(shape[axis + 1 :]) for axis, position in enumerate(index))


def _declare(buffer: Buffer, length: Any, scope: str = "global") -> Any:
    # Callers' tensors and mapped weights have no more alignment than their elements.
    name, alignment = type_name(stored_as(buffer.dtype)), buffer.dtype.itemsize
    return tirx.decl_buffer(
        [length], name, "buffer", data_alignment=alignment, scope=scope, layout=None
    )


def _sequence(statements: list[Any]) -> Any:
    return tirx.stmt_seq(*statements, tirx.Evaluate(0))
