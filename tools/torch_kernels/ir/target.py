"""The interface between operators and devices. cpu/ and cuda/ implement it."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from torch_kernels.ir.expr import Expr
from torch_kernels.ir.im2col import Convolution
from torch_kernels.ir.kernel import Kernel
from torch_kernels.ir.method import Method
from torch_kernels.ir.module import Module
from torch_kernels.ir.rows import Row, is_innermost_reduced
from torch_kernels.ir.sizes import Index, Ranges, index_from, prod
from torch_kernels.ir.values import LoopNest, Result, Value


@dataclasses.dataclass(frozen=True)
class Attention:
    out: Result
    queries: Value
    keys: Value
    values: Value
    score: Callable[[Kernel, Expr, Index], Expr]  # Scales and masks the score at an index.
    enable_gqa: bool  # Whether several query heads may share one head of keys and values.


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
            for start, lanes in kernel.each_vector(x.shape, kept, work):
                yield Row(kernel, x.shape, reduced_axes, start, lanes)
