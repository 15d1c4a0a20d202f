"""Builds one TIR function, a statement at a time, with explicit vectors and threads."""

import abc
import contextlib
import dataclasses
import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sympy
import torch
import tvm
from tvm import tirx

from torch_kernels.dtypes import compute_dtype, storage_dtype
from torch_kernels.ir.expr import Expr, literal, type_name
from torch_kernels.ir.sizes import (
    Index,
    Ranges,
    Size,
    ceil_div,
    index_from,
    is_static,
    prod,
    quotient,
    to_tir,
    try_int,
)

_WIDEST_SHUFFLED_STRIDE = 4
_MOST_BYTES_ON_STACK = 2**13
# Without this annotation, a buffer is allocated by a call to TVM's runtime.
_ON_STACK = {"disable_lower_builtin": tirx.IntImm("int32", 1)}
IS_KERNEL = "is_kernel"  # This attribute tells our functions from those that Relax generates.


@dataclasses.dataclass(eq=False)
class Buffer:
    """Flat memory: an argument, a weight, a kernel's result, or scratch space within a kernel."""

    dtype: torch.dtype
    length: Size


class Kernel(abc.ABC):
    wrapping_type: str  # The type in which integers overflow safely.
    scratch_scope: str  # TVM's name for the memory that holds scratch buffers.

    def __init__(self, ranges: Ranges, lanes: int) -> None:
        self.ranges = ranges
        self.lanes = lanes  # How many float32 values fit in a vector register.
        self.parameters: dict[Buffer | sympy.Symbol, Any] = {}
        # The elements that were computed in this scope and those around it.
        self.computed: ChainMap[Hashable, Expr] = ChainMap()
        self.workspaces: list[Buffer] = []  # Extra outputs, which only this kernel reads.
        self._scopes: list[list[Any]] = [[]]
        self._scratch: dict[Buffer, Any] = {}
        self._symbols: dict[sympy.Symbol, Expr] = {}
        self._lane_numbers: set[sympy.Symbol] = set()
        self._names = itertools.count()

    def function(self, outputs: Sequence[Buffer]) -> tuple[Any, list[Buffer | sympy.Symbol]]:
        """Returns the finished TIR function, and the arguments to pass before its outputs."""
        inputs = [each for each in self.parameters if each not in outputs]
        parameters = [self.parameters[each] for each in inputs] + list(map(self._declared, outputs))
        function = tirx.PrimFunc(parameters, _sequence(self._scopes[0]))
        return function.with_attr({"tirx.noalias": True, IS_KERNEL: True}), inputs

    def bind(self, expr: Any, dtype: torch.dtype, lanes: int) -> Expr:
        """Evaluates a TIR expression once, here, and returns its result."""
        # Not tirx.Bind: TVM analyses each of those, which fails on vector masks. LLVM turns
        # these cells into registers. TVM allocates a bit for each bool, but stores a byte.
        room = 8 if dtype is torch.bool else 1
        cell = tirx.decl_buffer([room], type_name(dtype, lanes), "v", scope="local", layout=None)
        self._scopes[-1] += [tirx.AllocBuffer(cell, _ON_STACK), tirx.BufferStore(cell, expr, [0])]
        return Expr(self, tirx.BufferLoad(cell, [0]), dtype, lanes)

    def number(self, value: Any, dtype: torch.dtype = torch.int64) -> Expr:
        """Returns a Python number or a sympy expression as an Expr."""
        value = bool(value) if value is sympy.true or value is sympy.false else try_int(value)
        if isinstance(value, bool | int | float):
            return literal(self, value, dtype)
        expr = to_tir(value, self._variable)
        name, _, lanes = str(expr.ty.dtype).partition("x")
        return self.bind(expr, getattr(torch, name), int(lanes or 1)).to(dtype)

    def is_below(self, position: Size, length: Size) -> Expr:
        return self.number(position) < self.number(length)

    def as_index(self, element: Expr) -> Size:
        """Returns a symbol for a computed integer, so that it can be part of an index."""
        symbol = sympy.Symbol(f"i{next(self._names)}", integer=True)
        self._symbols[symbol] = element.to(torch.int64)
        return symbol

    def _variable(self, symbol: sympy.Symbol) -> Any:
        if symbol in self._symbols:
            return self._symbols[symbol].tir
        return self.parameters.setdefault(symbol, tirx.Var("size", "int64"))

    def _declared(self, buffer: Buffer) -> Any:
        if buffer in self._scratch:
            return self._scratch[buffer]
        if buffer not in self.parameters:
            self.parameters[buffer] = _declare(buffer, tirx.Var("length", "int64"))
        return self.parameters[buffer]

    def scratch(self, dtype: torch.dtype, length: Size) -> Buffer:
        """Allocates a buffer until the end of this scope. Small ones end up in registers."""
        buffer = Buffer(dtype, length)
        self._scratch[buffer] = _declare(buffer, to_tir(length, self._variable), self.scratch_scope)
        is_small = is_static(length) and 0 < length * dtype.itemsize <= _MOST_BYTES_ON_STACK
        place = _ON_STACK if is_small else {}
        self._scopes[-1].append(tirx.AllocBuffer(self._scratch[buffer], place))
        return buffer

    def _ramp(self, offset: Size) -> tuple[Size, Size, int] | None:
        """Returns the start, stride and lanes of a vector offset, if it is evenly spaced."""
        symbols = () if is_static(offset) else offset.free_symbols & self._symbols.keys()
        vectors = [symbol for symbol in symbols if self._symbols[symbol].lanes > 1]
        if len(vectors) != 1 or vectors[0] not in self._lane_numbers:
            return None
        start, second = (offset.xreplace({vectors[0]: sympy.Integer(lane)}) for lane in (0, 1))
        return start, try_int(sympy.expand(second - start)), self._symbols[vectors[0]].lanes

    def _address(self, offset: Size) -> tuple[Any, int]:
        if ramp := self._ramp(offset):
            start, stride, lanes = ramp
            start, stride = to_tir(start, self._variable), to_tir(stride, self._variable)
            return tirx.Ramp(start, stride, lanes), lanes
        element = self.number(offset)
        return element.tir, element.lanes

    def load(self, buffer: Buffer, offset: Size) -> Expr:
        start, stride, lanes = self._ramp(offset) or (0, 1, 1)
        if is_static(stride) and 1 < stride <= _WIDEST_SHUFFLED_STRIDE and lanes <= self.lanes:
            # One wide load and a shuffle are faster than a load for each lane.
            span = (lanes - 1) * stride + 1
            return self.load(buffer, start + self.lane(span)).shuffle(range(0, span, stride))
        address, lanes = self._address(offset)
        loaded = tirx.BufferLoad(self._declared(buffer), [address])
        return self.bind(loaded, storage_dtype(buffer.dtype), lanes).from_storage(buffer.dtype)

    def store(self, buffer: Buffer, offset: Size, element: Expr) -> None:
        address, lanes = self._address(offset)
        value = element.to_storage(buffer.dtype).broadcast(lanes)
        self._scopes[-1].append(tirx.BufferStore(self._declared(buffer), value, [address]))

    def require(self, condition: Expr, message: str) -> None:
        """Fails the call with a ValueError unless the condition holds. Not for parallel loops."""
        kind, text = tvm.ir.StringImm("ValueError"), tvm.ir.StringImm(message)
        self._scopes[-1].append(tirx.AssertStmt(condition.tir, kind, [text]))

    @contextlib.contextmanager
    def _scope(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        self._scopes.append([])
        self.computed = self.computed.new_child()
        yield
        self.computed = self.computed.parents
        body = _sequence(self._scopes.pop())
        self._scopes[-1].append(wrap(body))

    def when(self, condition: Expr) -> AbstractContextManager[None]:
        return self._scope(lambda body: tirx.IfThenElse(condition.tir, body, None))

    @contextlib.contextmanager
    def loop(self, count: Size, *, threads: bool = False) -> Iterator[Size]:
        if count == 1:
            yield 0
            return
        variable, extent = tirx.Var("i", "int64"), to_tir(count, self._variable)
        kind = tirx.ForKind.PARALLEL if threads else tirx.ForKind.SERIAL
        start = tirx.IntImm("int64", 0)
        with self._scope(lambda body: tirx.For(variable, start, extent, kind, body)):
            yield self.as_index(Expr(self, variable, torch.int64))

    @contextlib.contextmanager
    def loops(self, counts: Sequence[Size]) -> Iterator[list[Size]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self.loop(count)) for count in counts]

    def each_vector(
        self, shape: Sequence[Size], order: Sequence[int], cost: Size, lanes: int = 0
    ) -> Iterator[tuple[Index, int]]:
        """Opens parallel loops over the axes in `order`, with vectors along the last of them.

        Yields an index and its lane count once for each loop body that the caller must write.
        `cost` estimates the operations for each element.
        """
        if not (axes := [axis for axis in order if shape[axis] != 1]):
            yield [0] * len(shape), 1
            return
        for positions, width in self._parallel_vectors([shape[axis] for axis in axes], cost, lanes):
            yield index_from(len(shape), axes, positions), width

    def unravel(self, flat: Size, shape: Sequence[Size]) -> list[Size]:
        """Returns the index of the element at a row-major offset."""
        index: list[Size] = []
        for axis in reversed(range(len(shape))):
            if prod(shape[:axis]) == 1:
                return [*[0] * axis, flat, *index]
            rest = quotient(flat, shape[axis])
            rest = rest if shape[axis] == 1 else self.as_index(self.number(rest))
            index.insert(0, flat - rest * shape[axis])
            flat = rest
        return index

    def lane(self, lanes: int) -> Size:
        """Returns the vector (0, 1, 2, ...). Adding it to a position makes a vector of them."""
        if lanes == 1:
            return 0
        symbol = sympy.Symbol(f"lane{lanes}", integer=True)
        numbers = tirx.Ramp(tirx.IntImm("int64", 0), tirx.IntImm("int64", 1), lanes)
        self._symbols[symbol] = Expr(self, numbers, torch.int64, lanes)
        self._lane_numbers.add(symbol)
        return symbol

    def vectors(self, length: Size, lanes: int = 0) -> Iterator[tuple[Size, int]]:
        """Loops over whole vectors, then the remainder. Yields each body's position and lanes."""
        lanes = lanes or self.lanes
        whole = quotient(length, lanes)
        rest = try_int(length - whole * lanes)
        if whole != 0:
            with self.loop(whole) as chunk:
                yield chunk * lanes + self.lane(lanes), lanes
        if not is_static(rest):
            with self.loop(rest) as position:
                yield whole * lanes + position, 1
        elif rest:
            yield whole * lanes + self.lane(rest), rest

    def at_most(self, size: Size, limit: Size) -> Size:
        if is_static(size, limit):
            return min(int(size), int(limit))
        return self.as_index(self.number(size).minimum(self.number(limit)))

    def chunk_length(self, start: Size, length: Size, chunk: int) -> Size:
        """Returns the length of the chunk at `start`. The last chunk of an axis may be short."""
        is_even = is_static(length) and length % chunk == 0
        return chunk if is_even else self.at_most(length - start, chunk)

    def chunk_vectors(
        self, start: Size, length: Size, chunk: int, lanes: int = 0
    ) -> Iterator[tuple[Size, int]]:
        """Does what `vectors` does, for the chunk at `start`. Positions count from there."""
        if not is_static(length):
            yield from self.vectors(self.chunk_length(start, length, chunk), min(lanes, self.lanes))
            return
        whole, rest = divmod(int(length), chunk)
        if not whole or not rest:
            yield from self.vectors(rest or chunk, lanes)
            return
        is_whole = self.is_below(start, whole * chunk)
        for condition, count in ((is_whole, chunk), (~is_whole, rest)):
            with self.when(condition):
                yield from self.vectors(count, lanes)

    def even_chunks(self, length: Size, longest: int) -> tuple[Size, Size]:
        """Returns the fewest chunks that cover `length`, and the least length that they need."""
        count = ceil_div(length, longest)
        if is_static(count):
            return count, ceil_div(length, max(count, 1))
        ratio = self.number(length + count - 1) / self.number(count).maximum(1)
        return count, self.as_index(ratio)

    @abc.abstractmethod
    def intrinsic(self, name: str, *operands: Any) -> Any:
        """Returns a call of a float function that the hardware has. `name` is LLVM's for it."""

    @abc.abstractmethod
    def parallel_loops(
        self, counts: Sequence[Size], work: Size
    ) -> AbstractContextManager[list[Size]]:
        """Opens loops whose iterations are independent. `work` estimates their total operations."""

    @abc.abstractmethod
    def _parallel_vectors(
        self, counts: Sequence[Size], cost: Size, lanes: int
    ) -> Iterator[tuple[Index, int]]:
        """Does the work of `each_vector`, for lengths that are already in loop order."""

    @abc.abstractmethod
    def each_update(
        self, shape: Sequence[Size], independent: Sequence[int], vectorize: bool, size: Size
    ) -> Iterator[Index]:
        """Opens the loops of a scatter into `size` elements, and yields an update's index.

        Updates that differ on an `independent` axis never collide. All others run in order.
        `vectorize` says that neighbours on the last axis also have evenly spaced destinations.
        """


class Variable:
    """A mutable scalar or vector, such as a loop's accumulator."""

    def __init__(self, kernel: Kernel, dtype: torch.dtype, lanes: int, initial: float) -> None:
        self._kernel, self._lanes = kernel, kernel.lane(lanes)
        self._buffer = kernel.scratch(compute_dtype(dtype), lanes)
        self.set(kernel.number(initial, dtype))

    def get(self) -> Expr:
        return self._kernel.load(self._buffer, self._lanes)

    def set(self, element: Expr) -> None:
        self._kernel.store(self._buffer, self._lanes, element)


def _declare(buffer: Buffer, length: Any, scope: str = "global") -> Any:
    # Callers' tensors and mapped weights have no more alignment than their elements.
    name, alignment = type_name(storage_dtype(buffer.dtype)), buffer.dtype.itemsize
    return tirx.decl_buffer(
        [length], name, "buffer", data_alignment=alignment, scope=scope, layout=None
    )


def _sequence(statements: list[Any]) -> Any:
    return tirx.stmt_seq(*statements, tirx.Evaluate(0))
