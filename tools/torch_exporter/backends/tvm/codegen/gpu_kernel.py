"""Writes one TIR function as a series of CUDA launches. An element is one thread's number."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tvm import tirx

from torch_exporter.backends.tvm.codegen.elements import Element, computed_as, type_name
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel
from torch_exporter.backends.tvm.codegen.sizes import (
    Ranges,
    Size,
    chunks,
    is_fixed,
    product,
    to_tir,
)

THREADS = 256  # In a block.
_MOST_PRIVATE_BYTES = 256  # The driver sets this aside for each thread that the GPU can hold.
_IN_CUDA = {"fmuladd": "fma", "roundeven": "rint"}


@dataclasses.dataclass(eq=False)
class _Share(Buffer):
    """A task's part of a workspace."""

    whole: Buffer
    start: Size


class GpuKernel(Kernel):
    """What is written between launches becomes a launch of one thread."""

    wrapping_type = "uint64"
    scratch_scope = "local"

    def __init__(self, ranges: Ranges) -> None:
        super().__init__(ranges, lanes=1)
        self._launches: list[Any] = []
        self._task: tuple[Size, Size] | None = None  # The one at hand, and how many there are.

    def intrinsic(self, name: str, *operands: Any) -> Any:
        dtype = str(operands[0].ty.dtype)
        suffix = "f" if dtype == "float32" else ""
        return tirx.call_pure_extern(dtype, _IN_CUDA.get(name, name) + suffix, *operands)

    def function(self, outputs: Sequence[Buffer]) -> Any:
        self._launch_the_rest()
        self._scopes[0] = self._launches
        return super().function(outputs)

    @contextlib.contextmanager
    def blocks(self, counts: Sequence[Size], threads: int) -> Iterator[tuple[list[Size], Size]]:
        """A block for each index. Gives that index, and the thread's number in its block."""
        assert len(self._scopes) == 1, "a launch cannot lie within a loop or another launch"
        self._launch_the_rest()
        total = product(counts)
        block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
        # CUDA refuses a grid without blocks.
        extent = tirx.max(to_tir(total, self._variable), 1)
        with self._scope(lambda body: _launch(block, extent, thread, threads, body)):
            numbers = [Element(self, each, torch.int64) for each in (block, thread)]
            with self.when(numbers[0] < self.number(total)):
                yield self.unravel(self.position(numbers[0]), counts), self.position(numbers[1])
        self._launches.append(self._scopes[0].pop())

    @contextlib.contextmanager
    def tasks(self, counts: Sequence[Size], work: Size) -> Iterator[list[Size]]:
        """A thread for each. Neighbours on the last axis share a warp, and so their loads."""
        total = product(counts)
        with self.blocks([chunks(total, THREADS)], THREADS) as ((block,), thread):
            task = self.position(self.number(block * THREADS + thread))
            with self.when(self.number(task) < self.number(total)):
                self._task = task, total
                yield self.unravel(task, counts)
                self._task = None

    def _launch_the_rest(self) -> None:
        if self._scopes[0]:
            body = tirx.stmt_seq(*self._scopes[0], tirx.Evaluate(0))
            block, thread = tirx.Var("block", "int64"), tirx.Var("thread", "int64")
            self._launches.append(_launch(block, tirx.IntImm("int64", 1), thread, 1, body))
            self._scopes[0].clear()
            self.known.clear()

    def shared(self, dtype: torch.dtype, length: int) -> Buffer:
        """Scratch space of the whole block."""
        buffer = Buffer(_plain(dtype), length)
        declared = tirx.decl_buffer(
            [length], type_name(buffer.dtype), "shared", scope="shared", layout=None
        )
        self._scratch[buffer] = declared
        self._scopes[-1].append(tirx.AllocBuffer(declared, {}))
        return buffer

    def barrier(self) -> None:
        """Every thread of the block must come here."""
        self._scopes[-1].append(tirx.Evaluate(tirx.call_extern("void", "__syncthreads")))

    def scratch(self, dtype: torch.dtype, length: Size) -> Buffer:
        if is_fixed(length) and 0 < length * dtype.itemsize <= _MOST_PRIVATE_BYTES:
            return super().scratch(dtype, length)
        assert self._task
        task, total = self._task
        self.workspaces.append(Buffer(dtype, total * length))
        return _Share(dtype, length, self.workspaces[-1], task * length)

    def load(self, buffer: Buffer, offset: Size) -> Element:
        return super().load(*_resolved(buffer, offset))

    def store(self, buffer: Buffer, offset: Size, element: Element) -> None:
        super().store(*_resolved(buffer, offset), element)


def _plain(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype is torch.bool else computed_as(dtype)


def _resolved(buffer: Buffer, offset: Size) -> tuple[Buffer, Size]:
    return (buffer.whole, buffer.start + offset) if isinstance(buffer, _Share) else (buffer, offset)


def _launch(block: Any, blocks: Any, thread: Any, threads: int, body: Any) -> Any:
    for variable, extent, name in (
        (thread, tirx.IntImm("int64", threads), "threadIdx.x"),
        (block, blocks, "blockIdx.x"),
    ):
        axis = tirx.IterVar(None, variable, tirx.IterVar.ThreadIndex, name)
        body = tirx.AttrStmt(axis, "thread_extent", extent, body)
    return body
