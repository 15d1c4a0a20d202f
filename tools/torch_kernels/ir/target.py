"""The interface between operators and devices. cpu/ and cuda/ implement it."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch_kernels import packing
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir.expr import Expr
from torch_kernels.ir.in_place import InPlace
from torch_kernels.ir.kernel import Buffer, Kernel, Variable
from torch_kernels.ir.method import Call, Method
from torch_kernels.ir.module import Module
from torch_kernels.ir.rows import Row, is_innermost_reduced
from torch_kernels.ir.sizes import Index, Ranges, equal, index_from, is_static, prod
from torch_kernels.ir.values import Emit, LoopNest, Result, Value, channels_last
from torch_kernels.ir.window import Window, WindowReduction


@dataclasses.dataclass(frozen=True)
class Attention:
    out: Result
    queries: Value
    keys: Value
    values: Value
    score: Callable[[Kernel, Expr, Index], Expr]  # Scales and masks the score at an index.
    mask: Value | None  # `score` applies these two. A target may skip the keys that they hide.
    is_causal: bool
    enable_gqa: bool  # Whether several query heads may share one head of keys and values.


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A dense convolution. Its methods make it a matmul of image windows (implicit im2col)."""

    out: Result
    x: Value  # It may still have a `producer`.
    filters: Value
    window: Window
    groups: int
    is_phase: bool = False  # Whether it is one of several that make up a transposed convolution.

    @property
    def is_pointwise(self) -> bool:
        """Whether each output pixel is a matmul of one input pixel."""
        window = self.window
        # The `output_padding` of a transposed convolution adds pixels that read only padding.
        is_inside = max(window.stride) > 1 or all(map(equal, self.out.shape[2:], self.x.shape[2:]))
        return {*window.taps, self.groups} == {1} and {*window.padding} == {0} and is_inside

    def filter_matrices(self, method: Method) -> Value:
        """Returns the matmul's right side: (group, taps..., input channel, output channel)."""
        if self.filters.is_weight:
            return method.precompute(packing.filter_matrices, self.filters, self.groups)
        outputs, inputs, *taps = self.filters.shape
        columns = outputs // self.groups
        shape = [self.groups, *taps, inputs, columns]
        return self.filters.view(shape, lambda at: [at[0] * columns + at[-1], at[-2], *at[1:-2]])

    def padded_image(self, method: Method) -> Value:
        """Returns the input, padded and in memory, as (batch, positions..., channel)."""
        order, x = channels_last(self.x.rank), method.cast(self.x, self.out.dtype)
        if x.producer and is_static(*self.window.padding):
            return self.window.stored_with_padding(method, x, order).permute(order)
        padded = self.window.padded(method, method.readable(x), self.out.shape[2:])
        return method.contiguous(padded, order).permute(order)

    def windows(self, image: Value) -> Value:
        """Returns the matmul's left side: (group, batch, positions..., taps..., input channel)."""
        batch, _, *positions = self.out.shape
        axes, depth = len(positions), image.shape[-1] // self.groups

        def to_image(index: Index) -> Index:
            group, item, *rest, channel = index
            pixel = self.window.input_index(rest[:axes], rest[axes:])
            return [item, *pixel, group * depth + channel]

        return image.view([self.groups, batch, *positions, *self.window.taps, depth], to_image)

    def result(self, method: Method, matmul: LoopNest) -> Value:
        """Returns the output, given the matmul of `windows` and `filter_matrices`."""
        out, columns = self.out, self.out.shape[1] // self.groups

        def loop_nest(kernel: Kernel, emit: Emit) -> None:
            matmul(kernel, lambda at, x: emit([at[1], at[0] * columns + at[-1], *at[2:-1]], x))

        return method.loop_nest(out.shape, out.dtype, loop_nest, channels_last(self.x.rank))


class Target(abc.ABC):
    name: str  # Messages use it.
    supports_int8 = False

    @abc.abstractmethod
    def kernel(self, ranges: Ranges) -> Kernel:
        """Returns an empty kernel, which knows how to share loops among this device's threads."""

    @abc.abstractmethod
    def matmul(self, method: Method, out: Result, left: Value, right: Value) -> LoopNest:
        """Multiplies matrices. `right` has the rank of `out`, or is one matrix for all batches."""

    @abc.abstractmethod
    def convolution(self, method: Method, convolution: Convolution) -> Value:
        """Convolves, without a bias. Depthwise and transposed convolutions do not come here."""

    @abc.abstractmethod
    def attention(self, method: Method, attention: Attention) -> Value:
        """Computes softmax(score(queries @ keys.mT)) @ values."""

    @abc.abstractmethod
    def require(self, method: Method, holds: Value, message: str) -> None:
        """Adds kernels that fail the call with `message` unless all of `holds` is true."""

    @abc.abstractmethod
    def export(self, module: Module, compiler: str, scratch: Path, library: Path) -> None:
        """Compiles the module into the shared library `library`."""

    def depthwise_input(self, method: Method, x: Value) -> Value:
        """Returns the images in a channels-last form that is quick to read many times."""
        return method.contiguous(method.readable(x), channels_last(x.rank))

    def reduce_windows(self, method: Method, reduction: WindowReduction) -> Value:
        """Pools, or convolves depthwise. Half types are not yet rounded."""
        out, x, window = reduction.out, reduction.x, reduction.window
        leading, dtype = x.rank - len(window.taps), compute_dtype(out.dtype)
        order = method.order(method.reusable(x))
        x = window.padded(method, x, out.shape[leading:], reduction.initial)
        if order[-1] >= leading:
            # Vectors run along the window, and so could not test for padding once for all lanes.
            x = method.materialize(x)

        def loop_nest(kernel: Kernel, emit: Emit) -> None:
            for index, width in kernel.each_vector(out.shape, order, prod(window.taps)):
                total = Variable(kernel, dtype, width, reduction.initial)
                with kernel.loops(window.taps) as tap:
                    pixel = window.input_index(index[leading:], tap)
                    element = x.load(kernel, [*index[:leading], *pixel])
                    total.set(reduction.fold(kernel, total.get(), element, index, tap))
                emit(index, total.get())

        return method.loop_nest(out.shape, dtype, loop_nest, order)

    def loop_kernel(self, method: Method, updated: Sequence[Buffer], body: InPlace) -> Call | None:
        """Returns a whole loop as one kernel, or None if it cannot be.

        `updated` are the buffers that outlast the loop. It runs while the first of them is true.
        """
        return None

    def each_row(
        self, kernel: Kernel, x: Value, order: Sequence[int], axes: Sequence[int], cost: int
    ) -> Iterator[Row]:
        """Opens parallel loops over the rows that reducing `axes` of `x` makes, and yields them.

        Vectors follow the innermost axis in `order`, whether or not it is reduced.
        """
        reduced_axes = [axis for axis in order if axis in axes]
        kept = [axis for axis in order if axis not in axes]
        work = cost * prod(x.shape[axis] for axis in axes)
        if is_innermost_reduced(x.shape, order, axes):
            counts = [x.shape[axis] for axis in kept]
            with kernel.parallel_loops(counts, work * prod(counts)) as index:
                yield Row(kernel, x.shape, reduced_axes, index_from(x.rank, kept, index), 1)
        else:
            # Each step along a row reaches another cache line, so it should use all of that line.
            wide = kernel.lanes * (4 if is_static(x.shape[kept[-1]]) else 1)
            for start, lanes in kernel.each_vector(x.shape, kept, work, wide):
                yield Row(kernel, x.shape, reduced_axes, start, lanes)
