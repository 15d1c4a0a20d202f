"""The loop nests that all kernels but matrix products are made of."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.gpu_kernel import THREADS, GpuKernel
from torch_exporter.backends.tvm.codegen.kernel import Kernel, Variable
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, chunks, is_fixed, product

_CHUNK = 2048  # Of a long innermost axis, for one task.
# Sums of more terms than this would lose digits in float32.
_LONGEST_FLOAT32_SUM = 2**12
_WARP = 32

Term = Callable[[Index], Element]
Combine = Callable[[Element, Element], Element]


def _placed(rank: int, axes: Sequence[int], positions: Sequence[Size]) -> list[Size]:
    by_axis = dict(zip(axes, positions, strict=True))
    return [by_axis.get(axis, 0) for axis in range(rank)]


def each_vector(
    kernel: Kernel, shape: Sequence[Size], order: Sequence[int], cost: Size, lanes: int = 0
) -> Iterator[tuple[Index, int]]:
    """Covers the axes in `order` with threads, and the last of them with vectors."""
    axes = [axis for axis in order if shape[axis] != 1]
    if not axes:
        yield [0] * len(shape), 1
        return
    if isinstance(kernel, GpuKernel):
        with kernel.tasks([shape[axis] for axis in axes], cost) as positions:
            yield _placed(len(shape), axes, positions), 1
        return
    *outer, length = (shape[axis] for axis in axes)
    is_long = kernel.ranges.largest(length) > _CHUNK and kernel.ranges.typical(product(outer)) < 48
    counts = [*outer, chunks(length, _CHUNK) if is_long else 1]
    with kernel.tasks(counts, product(outer) * length * cost) as (*index, chunk):
        start = chunk * _CHUNK
        if is_long:
            is_even = is_fixed(length) and length % _CHUNK == 0
            length = _CHUNK if is_even else kernel.at_most(length - start, _CHUNK)
        for position, width in kernel.vectors(length, lanes):
            yield _placed(len(shape), axes, [*index, start + position]), width


class Row:
    """The elements that reduce to one result, or to one vector of results."""

    def __init__(
        self, kernel: Kernel, shape: Sequence[Size], axes: Sequence[int], index: Index, lanes: int
    ) -> None:
        """`axes` run from the outermost. With one lane in `index`, the last of them has vectors."""
        self.index = index
        self._kernel, self._shape, self._lanes = kernel, shape, lanes
        self._axes = [axis for axis in axes if shape[axis] != 1]
        self.length = product(shape[axis] for axis in axes)

    @contextlib.contextmanager
    def _looping(self, axes: Sequence[int]) -> Iterator[list[Size]]:
        with self._kernel.loops([self._shape[axis] for axis in axes]) as positions:
            steps = _placed(len(self._shape), axes, positions)
            yield [start + step for start, step in zip(self.index, steps, strict=True)]

    def sweep(self) -> Iterator[tuple[Index, int]]:
        if self._lanes > 1 or not self._axes:
            with self._looping(self._axes) as index:
                yield index, self._lanes
            return
        *outer, last = self._axes
        with self._looping(outer) as index:
            for position, lanes in self._kernel.vectors(self._shape[last]):
                yield [*index[:last], position, *index[last + 1 :]], lanes

    def reduce(self, term: Term, combine: Combine, dtype: torch.dtype, first: float) -> Element:
        kernel = self._kernel
        total = Variable(kernel, dtype, self._lanes, first)
        wide = Variable(kernel, dtype, kernel.lanes, first)
        for index, lanes in self.sweep():
            element = term(index).to(computed_as(dtype))
            if lanes == self._lanes:
                total.set(combine(total.get(), element))
            elif lanes == kernel.lanes:
                wide.set(combine(wide.get(), element))
            else:
                for lane in range(lanes):
                    total.set(combine(total.get(), element.take([lane])))
        if self._lanes > 1:
            return total.get()
        return combine(total.get(), wide.get().across_lanes(combine))

    def sum(self, term: Term, dtype: torch.dtype) -> Element:
        is_long = self._kernel.ranges.largest(self.length) > _LONGEST_FLOAT32_SUM
        dtype = computed_as(dtype)
        held = torch.float64 if is_long and dtype.is_floating_point else dtype
        return self.reduce(term, Element.__add__, held, 0).to(dtype)

    def mean(self, term: Term, dtype: torch.dtype) -> Element:
        total = self.sum(term, dtype)
        return total / self._kernel.number(self.length, total.dtype)


class _BlockRow(Row):
    """The threads of a block take turns along it. All of them learn the result."""

    def __init__(
        self,
        kernel: GpuKernel,
        shape: Sequence[Size],
        axes: Sequence[int],
        index: Index,
        thread: Size,
        threads: int,
    ) -> None:
        super().__init__(kernel, shape, axes, index, 1)
        self._gpu, self._thread, self._threads = kernel, thread, threads

    def sweep(self) -> Iterator[tuple[Index, int]]:
        with self._gpu.loop(chunks(self.length - self._thread, self._threads)) as turn:
            lengths = [self._shape[axis] for axis in self._axes]
            positions = self._gpu.unravel(turn * self._threads + self._thread, lengths)
            steps = _placed(len(self._shape), self._axes, positions)
            yield [start + step for start, step in zip(self.index, steps, strict=True)], 1

    def reduce(self, term: Term, combine: Combine, dtype: torch.dtype, first: float) -> Element:
        kernel, thread = self._gpu, self._thread
        own = super().reduce(term, combine, dtype, first)
        partial = kernel.shared(dtype, self._threads)
        kernel.store(partial, thread, own)
        kernel.barrier()
        for halving in range(1, self._threads.bit_length()):
            half = self._threads >> halving
            with kernel.when(kernel.number(thread) < half):
                pair = (kernel.load(partial, at).to(own.dtype) for at in (thread, thread + half))
                kernel.store(partial, thread, combine(*pair))
            kernel.barrier()
        return kernel.load(partial, 0).to(own.dtype)


def each_row(
    kernel: Kernel, shape: Sequence[Size], order: Sequence[int], axes: Sequence[int], cost: int
) -> Iterator[Row]:
    """Vectors follow the innermost axis, whether or not it is one of `axes`."""
    reduced = [axis for axis in order if axis in axes]
    kept = [axis for axis in order if axis not in axes]
    innermost = [axis for axis in order if shape[axis] != 1][-1:]
    length, counts = product(shape[axis] for axis in axes), [shape[axis] for axis in kept]
    work, is_along = cost * length, set(innermost) <= set(reduced)
    usual, rows = kernel.ranges.large(length), kernel.ranges.large(product(counts))
    if isinstance(kernel, GpuKernel) and usual >= _WARP and (is_along or rows < usual):
        threads = min(max(1 << (usual // 4).bit_length(), _WARP), THREADS)
        with kernel.blocks(counts, threads) as (index, thread):
            first = _placed(len(shape), kept, index)
            yield _BlockRow(kernel, shape, reduced, first, thread, threads)
    elif is_along:
        with kernel.tasks(counts, work * product(counts)) as index:
            yield Row(kernel, shape, reduced, _placed(len(shape), kept, index), 1)
    else:
        for start, lanes in each_vector(kernel, shape, kept, work):
            yield Row(kernel, shape, reduced, start, lanes)


def lowest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return -math.inf
    return False if dtype is torch.bool else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    if dtype.is_floating_point:
        return math.inf
    return True if dtype is torch.bool else torch.iinfo(dtype).max
