"""Loops over the rows of a reduction, for operators such as sum, softmax and layer norm."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir.expr import Expr
from torch_kernels.ir.kernel import Kernel, Variable
from torch_kernels.ir.sizes import Index, Size, index_from, prod

# Sums of more terms than this would lose digits in float32.
_LONGEST_FLOAT32_SUM = 2**12

Term = Callable[[Index], Expr]  # Returns the term to reduce at an index.
Combine = Callable[[Expr, Expr], Expr]


class Row:
    """The elements that reduce to one result, or to one vector of results."""

    def __init__(
        self, kernel: Kernel, shape: Sequence[Size], axes: Sequence[int], index: Index, lanes: int
    ) -> None:
        """`axes` are listed from the outermost. If `lanes` is 1, the last one is vectorized."""
        self.index = index
        self._kernel, self._shape, self._lanes = kernel, shape, lanes
        self._axes = [axis for axis in axes if shape[axis] != 1]
        self.length = prod(shape[axis] for axis in axes)

    def _moved(self, axes: Sequence[int], positions: Index) -> list[Size]:
        steps = index_from(len(self._shape), axes, positions)
        return [start + step for start, step in zip(self.index, steps, strict=True)]

    @contextlib.contextmanager
    def _looping(self, axes: Sequence[int]) -> Iterator[list[Size]]:
        with self._kernel.loops([self._shape[axis] for axis in axes]) as positions:
            yield self._moved(axes, positions)

    def indices(self) -> Iterator[tuple[Index, int]]:
        """Opens loops over the row. Yields the index and lane count of each loop body."""
        if self._lanes > 1 or not self._axes:
            with self._looping(self._axes) as index:
                yield index, self._lanes
            return
        *outer, last = self._axes
        with self._looping(outer) as index:
            for position, lanes in self._kernel.vectors(self._shape[last]):
                yield [*index[:last], position, *index[last + 1 :]], lanes

    def reduce(self, term: Term, combine: Combine, dtype: torch.dtype, first: float) -> Expr:
        kernel = self._kernel
        total = Variable(kernel, dtype, self._lanes, first)
        wide = Variable(kernel, dtype, kernel.lanes, first)
        for index, lanes in self.indices():
            element = term(index).to(compute_dtype(dtype))
            if lanes == self._lanes:
                total.set(combine(total.get(), element))
            elif lanes == kernel.lanes:
                wide.set(combine(wide.get(), element))
            else:
                for lane in range(lanes):
                    total.set(combine(total.get(), element.shuffle([lane])))
        if self._lanes > 1:
            return total.get()
        return combine(total.get(), wide.get().reduce_lanes(combine))

    def sum(self, term: Term, dtype: torch.dtype) -> Expr:
        is_long = self._kernel.ranges.largest(self.length) > _LONGEST_FLOAT32_SUM
        dtype = compute_dtype(dtype)
        held = torch.float64 if is_long and dtype.is_floating_point else dtype
        return self.reduce(term, Expr.__add__, held, 0).to(dtype)

    def mean(self, term: Term, dtype: torch.dtype) -> Expr:
        total = self.sum(term, dtype)
        return total / self._kernel.number(self.length, total.dtype)


def is_innermost_reduced(shape: Sequence[Size], order: Sequence[int], axes: Sequence[int]) -> bool:
    return all(axis in axes for axis in [axis for axis in order if shape[axis] != 1][-1:])
