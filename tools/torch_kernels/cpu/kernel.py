"""Kernels for a CPU: loops on a thread pool, with SIMD vectors along the innermost axis."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
import tvm
import tvm_ffi
from tvm import tirx

from torch_kernels.ir import Buffer, Index, Kernel, Size, Variable
from torch_kernels.ir.sizes import ceil_div, prod

# With fewer scalar operations than this, the thread pool costs more than it saves.
_LEAST_PARALLEL_WORK = 2**16
_TASK_WORK = 2**13  # A long innermost axis is split into tasks of about this many operations.
_ENOUGH_TASKS = 48  # With this many, the threads get about equal shares.


@dataclasses.dataclass(frozen=True)
class Cpu:
    name: str
    lanes: int  # How many float32 values fit in a vector register.
    registers: int  # How many vector registers there are.
    features: Sequence[str]  # In the names of /proc/cpuinfo.
    llvm_options: Mapping[str, Any]  # The fields of TVM's target, such as "mcpu".

    @property
    def has_vnni(self) -> bool:
        return "avx512_vnni" in self.features


class PixelSink(Protocol):
    """Takes a convolution's output a pixel at a time, if its value `has_whole_pixels`."""

    def begin(self) -> None:
        """Comes before a thread emits a tile of pixels."""

    def finish(self, pixel: Size) -> None:
        """Comes after it has emitted all channels of a pixel. Pixels count in row-major order."""


class CpuKernel(Kernel):
    wrapping_type = "int128"
    scratch_scope = "global"
    pixel_sink: PixelSink | None = None

    def intrinsic(self, name: str, *operands: Any) -> Any:
        return tirx.call_llvm_pure_intrin(str(operands[0].ty.dtype), f"llvm.{name}", *operands)

    def prefetch(self, buffer: Buffer, offset: Size) -> None:
        """Prefetches into the L2 cache. An offset past the end does no harm."""
        place = tirx.BufferLoad(self._declared(buffer), [self._address(offset)[0]])
        call = tirx.call_llvm_intrin("void", "llvm.prefetch", tirx.address_of(place), 0, 2, 1)
        self._scopes[-1].append(tirx.Evaluate(call))

    @contextlib.contextmanager
    def outlined(self) -> Iterator[None]:
        """Puts a scope in its own function, so that the code around it takes no registers."""
        name = tvm.ir.StringImm("tile")
        with self._scope(lambda body: tirx.AttrStmt(0, "compute_scope", name, body)):
            yield
        # Until its next statement TVM keeps that function's debug location, which LLVM refuses.
        self.bind(tirx.IntImm("int64", 0), torch.int64, 1)

    def _is_parallel(self, counts: Sequence[Size], work: Size) -> bool:
        return bool(prod(counts) != 1 and self.ranges.large(work) >= _LEAST_PARALLEL_WORK)

    def on_each_thread(
        self, counts: Sequence[Size], work: Size
    ) -> contextlib.AbstractContextManager[None]:
        """Opens a scope for these `parallel_loops`, in which each thread has its own scratch."""
        if not self._is_parallel(counts, work):
            return self._scope(lambda body: body)
        launch, one = "pragma_parallel_launch_point", tirx.IntImm("int32", 1)
        return self._scope(lambda body: tirx.AttrStmt(0, launch, one, body))

    def while_true(self, flag: Buffer) -> contextlib.AbstractContextManager[None]:
        test = tirx.BufferLoad(self._declared(flag), [tirx.IntImm("int64", 0)])
        holds = tirx.NE(test, tirx.IntImm("uint8", 0))
        # TVM frees scratch buffers at the end of an `if`, but not of a `while`.
        return self._scope(lambda body: tirx.While(holds, tirx.IfThenElse(holds, body, None)))

    def inline(self, function: Any, arguments: Sequence[Any]) -> None:
        """Adds the statements of a finished kernel. Each argument is a buffer or a symbol."""
        own = (self._declared(x) if isinstance(x, Buffer) else self._variable(x) for x in arguments)
        given = dict(zip(function.params, own, strict=True))
        replace = tirx.Var, lambda variable: given.get(variable, variable)
        self._scopes[-1].append(tvm_ffi.structural_map(function.body, replace))

    def when_changed(self) -> Callable[[Size], contextlib.AbstractContextManager[None]]:
        """Returns a function that opens a scope, which runs unless it got the same number last."""
        last = Variable(self, torch.int64, 1, -1)

        @contextlib.contextmanager
        def scope(number: Size) -> Iterator[None]:
            with self.when(~last.get().equals(self.number(number))):
                last.set(self.number(number))
                yield

        return scope

    @contextlib.contextmanager
    def parallel_loops(self, counts: Sequence[Size], work: Size) -> Iterator[list[Size]]:
        if not self._is_parallel(counts, work):
            with self.loops(counts) as index:
                yield index
            return
        # The innermost axes stay plain loops, once the others give enough tasks to share out.
        shared = len(counts)
        while shared > 1 and self.ranges.typical(prod(counts[: shared - 1])) >= _ENOUGH_TASKS:
            shared -= 1
        with self.loop(prod(counts[:shared]), threads=True) as task:
            outer = self.unravel(task, counts[:shared])
            with self.loops(counts[shared:]) as inner:
                yield [*outer, *inner]

    def _parallel_vectors(
        self, counts: Sequence[Size], cost: Size, lanes: int
    ) -> Iterator[tuple[Index, int]]:
        *outer, length = counts
        lanes, typical_cost = lanes or self.lanes, max(self.ranges.typical(cost), 1)
        chunk = lanes * ceil_div(_TASK_WORK, lanes * typical_cost)
        has_few_rows = self.ranges.typical(prod(outer)) < _ENOUGH_TASKS
        is_parallel = self._is_parallel(counts, prod(counts) * cost)
        if not (is_parallel and has_few_rows and self.ranges.largest(length) > chunk):
            with self.parallel_loops(outer, prod(counts) * cost) as index:
                yield from (([*index, at], width) for at, width in self.vectors(length, lanes))
            return
        tasks = [*outer, ceil_div(length, chunk)]
        with self.parallel_loops(tasks, prod(counts) * cost) as (*index, number):
            for at, width in self.chunk_vectors(number * chunk, length, chunk, lanes):
                yield [*index, number * chunk + at], width

    def each_update(
        self, shape: Sequence[Size], independent: Sequence[int], vectorize: bool, size: Size
    ) -> Iterator[Index]:
        counts = shape[:-1] if vectorize else shape
        with self.when(self.number(size) > 0), self.loops(counts) as outer:
            if vectorize:
                yield from ([*outer, last] for last, _ in self.vectors(shape[-1]))
            else:
                yield outer
