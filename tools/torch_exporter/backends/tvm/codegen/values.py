"""Tensors while compiling. Most are formulas, which fuse into the kernel that needs them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import torch

from torch_exporter.backends.tvm.codegen.elements import Element
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, offset_in
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, is_fixed, plain, product

Formula = Callable[[Kernel, Index], Element]
Address = Callable[[Index], Size]
Yield = Callable[[Index, Element], None]
Nest = Callable[[Kernel, Yield], None]


@dataclasses.dataclass(eq=False)
class Weight(Buffer):
    """Is made when linking, by this step of the recipe."""

    step: int


@dataclasses.dataclass(eq=False)
class Value:
    """Is in a `buffer`, or has a `formula`, or has a `nest` of loops that yields its elements."""

    shape: tuple[Size, ...]
    dtype: torch.dtype
    address: Address  # Linear in the index. Without a buffer it only tells the best layout.
    buffer: Buffer | None = None
    formula: Formula | None = None
    nest: Nest | None = None
    # The value with a nest that the formula reads, at the same index. It must run in that nest.
    follows: "Value | None" = None
    name: str = ""  # For the nest's kernel.
    cost: int = 0  # Roughly, in operations for each element.
    step: int | None = None  # Of the recipe, if it depends on weights alone.

    @classmethod
    def stored(cls, buffer: Buffer, shape: Sequence[Size], order: Sequence[int] = ()) -> Self:
        return cls(tuple(shape), buffer.dtype, dense(shape, order), buffer)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def source(self) -> "Value | None":
        """The value whose nest has to run before this one can be read."""
        if self.buffer:
            return None
        return self if self.nest else self.follows and self.follows.source

    def strides(self) -> list[Size]:
        start = self.address([0] * self.rank)
        units = ([int(each == axis) for each in range(self.rank)] for axis in range(self.rank))
        strides = (self.address(unit) - start for unit in units)
        return [plain(each) if is_fixed(each) else plain(each.expand()) for each in strides]

    def at(self, kernel: Kernel, index: Index) -> Element:
        if self.numel == 0:
            return kernel.number(0, self.dtype)  # Padding asks, and drops the answer.
        key = (self, *index)
        if key not in kernel.known:
            if self.buffer:
                kernel.known[key] = kernel.load(self.buffer, self.address(index))
            else:
                assert self.formula, "a nest's elements can be read only as it yields them"
                kernel.known[key] = self.formula(kernel, index)
        return kernel.known[key]

    def put(self, kernel: Kernel, index: Index, element: Element) -> None:
        assert self.buffer
        kernel.store(self.buffer, self.address(index), element)

    def view(self, shape: Sequence[Size], to_mine: Callable[[Index], Index]) -> "Value":
        """`to_mine` must be linear."""
        assert not self.source
        return Value(
            tuple(map(plain, shape)),
            self.dtype,
            lambda index: self.address(to_mine(index)),
            self.buffer,
            lambda kernel, index: self.at(kernel, to_mine(index)),
            cost=self.cost,
        )

    def permute(self, axes: Sequence[int]) -> "Value":
        places = [list(axes).index(axis) for axis in range(self.rank)]
        shape = [self.shape[axis] for axis in axes]
        return self.view(shape, lambda index: [index[place] for place in places])

    def expand(self, shape: Sequence[Size]) -> "Value":
        return self.view(shape, lambda index: broadcast_index(self.shape, index))

    def slice(self, axis: int, start: Size, length: Size, step: Size = 1) -> "Value":
        return self.view(
            replaced(self.shape, axis, length),
            lambda index: replaced(index, axis, start + step * index[axis]),
        )

    def select(self, axis: int, position: Size) -> "Value":
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return self.view(shape, lambda index: [*index[:axis], position, *index[axis:]])

    def unsqueeze(self, axis: int) -> "Value":
        shape = [*self.shape[:axis], 1, *self.shape[axis:]]
        return self.view(shape, lambda index: [*index[:axis], *index[axis + 1 :]])


def dense(shape: Sequence[Size], order: Sequence[int] = ()) -> Address:
    """`order` lists the axes from the outermost in memory. By default that is row-major."""
    axes = order or range(len(shape))
    lengths = [shape[axis] for axis in axes]
    return lambda index: offset_in(lengths, [index[axis] for axis in axes])


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def replaced(items: Sequence[Size], axis: int, item: Size) -> list[Size]:
    return [*items[:axis], item, *items[axis + 1 :]]


def broadcast_index(shape: Sequence[Size], index: Index) -> list[Size]:
    own = index[len(index) - len(shape) :]
    return [0 if length == 1 else position for length, position in zip(shape, own, strict=True)]
