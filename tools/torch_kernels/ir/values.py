"""Tensors at compile time. Most are lazy, and fuse into the kernel that needs their elements."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import torch

from torch_kernels.ir.expr import Expr
from torch_kernels.ir.kernel import Buffer, Kernel
from torch_kernels.ir.sizes import Index, Size, equal, is_static, offset_in, prod, replaced, try_int

Compute = Callable[[Kernel, Index], Expr]
Address = Callable[[Index], Size]  # Maps an index to an offset in a buffer.
Emit = Callable[[Index, Expr], None]  # Takes one finished element, and writes its epilogue.
LoopNest = Callable[[Kernel, Emit], None]  # Writes loops that emit each element once.


@dataclasses.dataclass(frozen=True)
class Result:
    """The shape and dtype that torch gives an operator's result, or its first result."""

    shape: tuple[Size, ...]
    dtype: torch.dtype


@dataclasses.dataclass(eq=False)
class Weight(Buffer):
    """A buffer that linking fills, by this step of the WeightPlan."""

    step: int


@dataclasses.dataclass(frozen=True)
class Origin:
    """A tensor, as float32 if it has a half type, and with its first axis indexed by any `items`.

    That is how `cache[slots].float()` can be read in place.
    """

    stored: "Value"
    items: "Value | None" = None


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor in one of three forms.

    It is in a `buffer`; or `compute` makes the element at any index, inside the kernel that reads
    it; or `loop_nest` writes loops of its own, as a matmul does, and emits each element in turn.
    """

    shape: tuple[Size, ...]
    dtype: torch.dtype
    address: Address  # It is linear in the index. Without a buffer, it is the preferred layout.
    buffer: Buffer | None = None
    compute: Compute | None = None
    loop_nest: LoopNest | None = None
    # A value with a loop nest that `compute` reads at the same index, and so must be fused into.
    epilogue_of: "Value | None" = None
    name: str = ""  # The name of the loop nest's kernel.
    has_whole_pixels: bool = False  # Whether that loop nest can finish one pixel after another.
    cost: int = 0  # Roughly how many operations each element takes.
    step: int | None = None  # Its step in the WeightPlan, if it depends on weights alone.
    repeats_heads_of: "Value | None" = None  # It is that value, with each head repeated in place.
    copied_from: Origin | None = None

    @classmethod
    def in_buffer(cls, buffer: Buffer, shape: Sequence[Size], order: Sequence[int] = ()) -> Self:
        return cls(tuple(shape), buffer.dtype, dense(shape, order), buffer)

    @classmethod
    def allocate(cls, dtype: torch.dtype, shape: Sequence[Size], order: Sequence[int] = ()) -> Self:
        """Returns a value in a new buffer, for a kernel to write."""
        return cls.in_buffer(Buffer(dtype, prod(shape)), shape, order)

    @property
    def is_weight(self) -> bool:
        return self.step is not None

    @property
    def origin(self) -> Origin:
        return self.copied_from or Origin(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return prod(self.shape)

    @property
    def producer(self) -> "Value | None":
        """Returns the value whose loop nest must run before this one can be read, if any."""
        if self.buffer:
            return None
        return self if self.loop_nest else self.epilogue_of and self.epilogue_of.producer

    def strides(self) -> list[Size]:
        start = self.address([0] * self.rank)
        units = ([int(each == axis) for each in range(self.rank)] for axis in range(self.rank))
        strides = (self.address(unit) - start for unit in units)
        return [try_int(each) if is_static(each) else try_int(each.expand()) for each in strides]

    def is_dense(self, order: Sequence[int]) -> bool:
        """Returns whether the layout is packed, with the axes in that order."""
        wanted = Value(self.shape, self.dtype, dense(self.shape, order)).strides()
        triples = zip(self.shape, self.strides(), wanted, strict=True)
        return all(length == 1 or equal(mine, other) for length, mine, other in triples)

    def is_whole_buffer(self, order: Sequence[int]) -> bool:
        """Returns whether it is exactly its buffer's elements, with the axes in that order."""
        return (
            self.buffer is not None
            and self.is_dense(order)
            and equal(self.buffer.length, self.numel)
            and self.address([0] * self.rank) == 0
        )

    def load(self, kernel: Kernel, index: Index) -> Expr:
        if self.numel == 0:
            return kernel.number(0, self.dtype)  # Padding reads this, and discards it.
        key = (self, *index)
        if key not in kernel.computed:
            if self.buffer:
                kernel.computed[key] = kernel.load(self.buffer, self.address(index))
            else:
                assert self.compute, "a loop nest's elements can be read only as it emits them"
                kernel.computed[key] = self.compute(kernel, index)
        return kernel.computed[key]

    def store(self, kernel: Kernel, index: Index, element: Expr) -> None:
        assert self.buffer
        kernel.store(self.buffer, self.address(index), element)

    def view(self, shape: Sequence[Size], to_source: Callable[[Index], Index]) -> "Value":
        """Returns a view. `to_source` maps its indices to this value's, and must be linear."""
        assert not self.producer
        return Value(
            tuple(map(try_int, shape)),
            self.dtype,
            lambda index: self.address(to_source(index)),
            self.buffer,
            lambda kernel, index: self.load(kernel, to_source(index)),
            cost=self.cost,
        )

    def permute(self, axes: Sequence[int]) -> "Value":
        places = [list(axes).index(axis) for axis in range(self.rank)]
        shape = [self.shape[axis] for axis in axes]
        return self.view(shape, lambda index: [index[place] for place in places])

    def transposed(self) -> "Value":
        return self.permute([*range(self.rank - 2), self.rank - 1, self.rank - 2])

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
    """Returns the addresses of a packed layout. `order` lists the axes from the outermost."""
    axes = order or range(len(shape))
    lengths = [shape[axis] for axis in axes]
    return lambda index: offset_in(lengths, [index[axis] for axis in axes])


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def broadcast_index(shape: Sequence[Size], index: Index) -> list[Size]:
    own = index[len(index) - len(shape) :]
    return [0 if length == 1 else position for length, position in zip(shape, own, strict=True)]
