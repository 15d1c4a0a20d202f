"""Kernels for a CPU: loops on a thread pool, with SIMD vectors along the innermost axis."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import tvm
from tvm import tirx

from torch_kernels.ir import Buffer, Index, Kernel, Size
from torch_kernels.ir.sizes import ceil_div, prod

# With fewer scalar operations than this, the thread pool costs more than it saves.
_LEAST_PARALLEL_WORK = 2**16
_CHUNK = 2048  # A long innermost axis is split into tasks of this length.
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


class CpuKernel(Kernel):
    wrapping_type = "int128"
    scratch_scope = "global"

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

    @contextlib.contextmanager
    def parallel_loops(self, counts: Sequence[Size], work: Size) -> Iterator[list[Size]]:
        if self.ranges.large(work) < _LEAST_PARALLEL_WORK:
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
        has_few_rows = self.ranges.typical(prod(outer)) < _ENOUGH_TASKS
        is_split = has_few_rows and self.ranges.largest(length) > _CHUNK
        tasks = [*outer, ceil_div(length, _CHUNK) if is_split else 1]
        with self.parallel_loops(tasks, prod(counts) * cost) as (*index, chunk):
            start = chunk * _CHUNK
            count = self.chunk_length(start, length, _CHUNK) if is_split else length
            for position, width in self.vectors(count, lanes):
                yield [*index, start + position], width

    def each_update(
        self, shape: Sequence[Size], independent: Sequence[int], vectorize: bool, size: Size
    ) -> Iterator[Index]:
        counts = shape[:-1] if vectorize else shape
        with self.when(self.number(size) > 0), self.loops(counts) as outer:
            if vectorize:
                yield from ([*outer, last] for last, _ in self.vectors(shape[-1]))
            else:
                yield outer
