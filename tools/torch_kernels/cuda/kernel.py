"""Builds one TIR function as a series of CUDA launches. An Expr is one thread's scalar."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tvm import tirx

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Buffer, Expr, Index, Kernel, Size
from torch_kernels.ir.expr import type_name
from torch_kernels.ir.rows import Combine, Row, Term
from torch_kernels.ir.sizes import Ranges, ceil_div, is_static, prod, to_tir

THREADS = 256  # The size of a thread block.
_MOST_PRIVATE_BYTES = 256  # The driver sets this aside for each thread that the GPU can hold.
_IN_CUDA = {"fmuladd": "fma", "roundeven": "rint"}


@dataclasses.dataclass(eq=False)
class _WorkspaceSlice(Buffer):
    """One thread's part of a workspace in global memory."""

    whole: Buffer
    start: Size


class CudaKernel(Kernel):
    """A kernel for a GPU. Statements between launches become a launch of one thread."""

    wrapping_type = "uint64"
    scratch_scope = "local"

    def __init__(self, ranges: Ranges) -> None:
        super().__init__(ranges, lanes=1)
        self._launches: list[Any] = []
        self._task: tuple[Size, Size] | None = None  # The current thread's number, and the total.

    def intrinsic(self, name: str, *operands: Any) -> Any:
        dtype = str(operands[0].ty.dtype)
        suffix = "f" if dtype == "float32" else ""
        return tirx.call_pure_extern(dtype, _IN_CUDA.get(name, name) + suffix, *operands)

    def function(self, outputs: Sequence[Buffer]) -> Any:
        self._launch_pending()
        self._scopes[0] = self._launches
        return super().function(outputs)

    @contextlib.contextmanager
    def blocks(self, counts: Sequence[Size], threads: int) -> Iterator[tuple[list[Size], Size]]:
        """Launches a block for each index. Yields that index, and the thread's number within it."""
        assert len(self._scopes) == 1, "a launch cannot lie within a loop or another launch"
        self._launch_pending()
        total = prod(counts)
        block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
        # CUDA refuses a grid without blocks.
        extent = tirx.max(to_tir(total, self._variable), 1)
        with self._scope(lambda body: _launch(block, extent, thread, threads, body)):
            numbers = [Expr(self, each, torch.int64) for each in (block, thread)]
            with self.when(numbers[0] < self.number(total)):
                yield self.unravel(self.as_index(numbers[0]), counts), self.as_index(numbers[1])
        self._launches.append(self._scopes[0].pop())

    @contextlib.contextmanager
    def parallel_loops(self, counts: Sequence[Size], work: Size) -> Iterator[list[Size]]:
        """Launches a thread for each index. Loads along the last axis coalesce."""
        total = prod(counts)
        with self.blocks([ceil_div(total, THREADS)], THREADS) as ((block,), thread):
            task = self.as_index(self.number(block * THREADS + thread))
            with self.when(self.is_below(task, total)):
                self._task = task, total
                yield self.unravel(task, counts)
                self._task = None

    def _parallel_vectors(
        self, counts: Sequence[Size], cost: Size, lanes: int
    ) -> Iterator[tuple[Index, int]]:
        with self.parallel_loops(counts, cost) as index:
            yield index, 1

    def each_update(
        self, shape: Sequence[Size], independent: Sequence[int], vectorize: bool, size: Size
    ) -> Iterator[Index]:
        parallel = [n if axis in independent else 1 for axis, n in enumerate(shape)]
        serial = [1 if axis in independent else n for axis, n in enumerate(shape)]
        with (
            self.parallel_loops(parallel, prod(shape)) as start,
            self.when(self.number(size) > 0),
            self.loops(serial) as steps,
        ):
            yield [first + step for first, step in zip(start, steps, strict=True)]

    def _launch_pending(self) -> None:
        if self._scopes[0]:
            body = tirx.stmt_seq(*self._scopes[0], tirx.Evaluate(0))
            block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
            self._launches.append(_launch(block, tirx.IntImm("int64", 1), thread, 1, body))
            self._scopes[0].clear()
            self.computed.clear()

    def shared(self, dtype: torch.dtype, length: int) -> Buffer:
        """Allocates shared memory for the thread block."""
        buffer = Buffer(torch.uint8 if dtype is torch.bool else compute_dtype(dtype), length)
        declared = tirx.decl_buffer(
            [length], type_name(buffer.dtype), "shared", scope="shared", layout=None
        )
        self._scratch[buffer] = declared
        self._scopes[-1].append(tirx.AllocBuffer(declared, {}))
        return buffer

    def barrier(self) -> None:
        """Synchronizes the block. Every one of its threads must get here."""
        self._scopes[-1].append(tirx.Evaluate(tirx.call_extern("void", "__syncthreads")))

    def scratch(self, dtype: torch.dtype, length: Size) -> Buffer:
        if is_static(length) and 0 < length * dtype.itemsize <= _MOST_PRIVATE_BYTES:
            return super().scratch(dtype, length)
        assert self._task
        task, total = self._task
        self.workspaces.append(Buffer(dtype, total * length))
        return _WorkspaceSlice(dtype, length, self.workspaces[-1], task * length)

    def load(self, buffer: Buffer, offset: Size) -> Expr:
        return super().load(*_resolved(buffer, offset))

    def store(self, buffer: Buffer, offset: Size, element: Expr) -> None:
        super().store(*_resolved(buffer, offset), element)


def _resolved(buffer: Buffer, offset: Size) -> tuple[Buffer, Size]:
    if isinstance(buffer, _WorkspaceSlice):
        return buffer.whole, buffer.start + offset
    return buffer, offset


def _launch(block: Any, blocks: Any, thread: Any, threads: int, body: Any) -> Any:
    for variable, extent, name in (
        (thread, tirx.IntImm("int64", threads), "threadIdx.x"),
        (block, blocks, "blockIdx.x"),
    ):
        axis = tirx.IterVar(None, variable, tirx.IterVar.ThreadIndex, name)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    return body


@dataclasses.dataclass
class BlockRow(Row):
    """A row that the threads of a block reduce together. All of them get the result."""

    kernel: CudaKernel
    thread: Size  # The current thread's number within the block.
    threads: int

    def indices(self) -> Iterator[tuple[Index, int]]:
        with self.kernel.loop(ceil_div(self.length - self.thread, self.threads)) as turn:
            lengths = [self.shape[axis] for axis in self.axes]
            positions = self.kernel.unravel(turn * self.threads + self.thread, lengths)
            yield self._moved(self.axes, positions), 1

    def reduce(self, term: Term, combine: Combine, dtype: torch.dtype, initial: float) -> Expr:
        kernel, thread = self.kernel, self.thread
        own = super().reduce(term, combine, dtype, initial)
        partial = kernel.shared(dtype, self.threads)
        kernel.store(partial, thread, own)
        kernel.barrier()
        for halving in range(1, self.threads.bit_length()):
            half = self.threads >> halving
            with kernel.when(kernel.number(thread) < half):
                pair = (kernel.load(partial, at).to(own.dtype) for at in (thread, thread + half))
                kernel.store(partial, thread, combine(*pair))
            kernel.barrier()
        return kernel.load(partial, 0).to(own.dtype)
