"""Loops over the rows of a reduction, for operators such as sum, softmax and layer norm."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir.expr import Expr
from torch_kernels.ir.kernel import Kernel, Variable
from torch_kernels.ir.sizes import Index, Size, index_from, prod, replaced

# Sums of more terms than this would lose digits in float32.
_LONGEST_FLOAT32_SUM = 2**12

Term = Callable[[Index], Expr]  # Returns the term to reduce at an index.
Combine = Callable[[Expr, Expr], Expr]


@dataclasses.dataclass
class Row:
    """The elements that reduce to one result, or to one vector of results."""

    kernel: Kernel
    shape: Sequence[Size]
    axes: Sequence[int]  # The reduced axes, from the outermost in memory.
    index: Index  # The index of the first element.
    lanes: int  # How many results there are. If only one, the last of `axes` is vectorized.

    def __post_init__(self) -> None:
        self.axes = [axis for axis in self.axes if self.shape[axis] != 1]
        self.length = prod(self.shape[axis] for axis in self.axes)

    def _moved(self, axes: Sequence[int], positions: Index) -> list[Size]:
        steps = index_from(len(self.shape), axes, positions)
        return [start + step for start, step in zip(self.index, steps, strict=True)]

    def indices(self) -> Iterator[tuple[Index, int]]:
        """Opens loops over the row. Yields the index and lane count of each loop body."""
        outer = self.axes if self.lanes > 1 else self.axes[:-1]
        with self.kernel.loops([self.shape[axis] for axis in outer]) as positions:
            index = self._moved(outer, positions)
            if outer == self.axes:
                yield index, self.lanes
                return
            for position, lanes in self.kernel.vectors(self.shape[self.axes[-1]]):
                yield replaced(index, self.axes[-1], position), lanes

    def reduce(self, term: Term, combine: Combine, dtype: torch.dtype, initial: float) -> Expr:
        kernel = self.kernel
        total = Variable(kernel, dtype, self.lanes, initial)
        wide = Variable(kernel, dtype, kernel.lanes, initial)
        for index, lanes in self.indices():
            element = term(index).to(compute_dtype(dtype))
            if lanes == self.lanes:
                total.set(combine(total.get(), element))
            elif lanes == kernel.lanes:
                wide.set(combine(wide.get(), element))
            else:
                for lane in range(lanes):
                    total.set(combine(total.get(), element.shuffle([lane])))
        if self.lanes > 1:
            return total.get()
        return combine(total.get(), wide.get().reduce_lanes(combine))

    def sum(self, term: Term, dtype: torch.dtype) -> Expr:
        is_long = self.kernel.ranges.largest(self.length) > _LONGEST_FLOAT32_SUM
        dtype = compute_dtype(dtype)
        held = torch.float64 if is_long and dtype.is_floating_point else dtype
        return self.reduce(term, Expr.__add__, held, 0).to(dtype)

    def mean(self, term: Term, dtype: torch.dtype) -> Expr:
        total = self.sum(term, dtype)
        return total / self.kernel.number(self.length, total.dtype)


def is_innermost_reduced(shape: Sequence[Size], order: Sequence[int], axes: Sequence[int]) -> bool:
    return all(axis in axes for axis in [axis for axis in order if shape[axis] != 1][-1:])
