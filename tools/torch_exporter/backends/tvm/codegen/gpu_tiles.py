"""The matrix product on a GPU.

A block makes a tile of the result. It brings both matrices through shared memory, a few terms at a
time, and each of its threads keeps a few rows and columns in registers.
"""

import itertools
from collections.abc import Callable

from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.gpu_kernel import GpuKernel
from torch_exporter.backends.tvm.codegen.kernel import Buffer, Kernel, Variable
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Size, chunks, product
from torch_exporter.backends.tvm.codegen.values import Nest, Value, Yield

_SIDE = 16  # A block is a square of threads, and takes as many terms at a time.
_MOST_PER_THREAD = 4  # Rows, or columns.


def product_nest(method: Method, left: Value, right: Value, batch_axes: int) -> Nest:
    """As `tiles.product_nest`, but neither matrix need be in memory."""
    dtype, depth_axes = computed_as(left.dtype), right.rank - batch_axes - 1
    batch, row_shape = left.shape[:batch_axes], left.shape[batch_axes:-depth_axes]
    depth_shape, columns = left.shape[-depth_axes:], right.shape[-1]
    rows, terms = product(row_shape), product(depth_shape)
    left, right = method.cheap(left), method.cheap(right).expand([*batch, *depth_shape, columns])
    tall, wide = (
        min(chunks(max(method.ranges.large(each), 1), _SIDE), _MOST_PER_THREAD)
        for each in (rows, columns)
    )
    # Neighbouring threads should read neighbouring addresses.
    terms_are_adjacent = (
        _innermost(method, left) >= left.rank - depth_axes,
        _innermost(method, right) < right.rank - 1,
    )

    def nest(kernel: Kernel, give: Yield) -> None:
        assert isinstance(kernel, GpuKernel)
        counts = [*batch, chunks(rows, tall * _SIDE), chunks(columns, wide * _SIDE)]
        with kernel.blocks(counts, _SIDE**2) as ((*at, down, across), thread):
            y, x = kernel.unravel(thread, [_SIDE, _SIDE])
            top, edge = down * tall * _SIDE, across * wide * _SIDE

            def of_left(row: Size, term: Size) -> Element:
                place = [*kernel.unravel(row, row_shape), *kernel.unravel(term, depth_shape)]
                return left.at(kernel, [*at, *place])

            def of_right(column: Size, term: Size) -> Element:
                return right.at(kernel, [*at, *kernel.unravel(term, depth_shape), column])

            def stage(
                read: Callable[[Size, Size], Element],
                span: tuple[Size, int, Size],
                first_term: Size,
                is_adjacent: bool,
            ) -> Buffer:
                """Zeros lie past the ends. One more in each row keeps threads off one bank."""
                start, per_thread, length = span
                staged = kernel.shared(dtype, per_thread * _SIDE * (_SIDE + 1))
                line, term = (y, x) if is_adjacent else (x, y)
                for own in (line + each * _SIDE for each in range(per_thread)):
                    value = Variable(kernel, dtype, 1, 0)
                    is_inside = kernel.number(start + own) < kernel.number(length)
                    is_inside &= kernel.number(first_term + term) < kernel.number(terms)
                    with kernel.when(is_inside):
                        value.set(read(start + own, first_term + term))
                    kernel.store(staged, own * (_SIDE + 1) + term, value.get())
                return staged

            cells = list(itertools.product(range(tall), range(wide)))
            totals = {cell: Variable(kernel, dtype, 1, 0) for cell in cells}
            with kernel.loop(chunks(terms, _SIDE)) as step:
                lefts = stage(of_left, (top, tall, rows), step * _SIDE, terms_are_adjacent[0])
                rights = stage(of_right, (edge, wide, columns), step * _SIDE, terms_are_adjacent[1])
                kernel.barrier()
                with kernel.loop(_SIDE) as term:
                    of_rows, of_columns = (
                        [
                            kernel.load(staged, (line + each * _SIDE) * (_SIDE + 1) + term)
                            for each in range(count)
                        ]
                        for staged, line, count in ((lefts, y, tall), (rights, x, wide))
                    )
                    for (i, j), total in totals.items():
                        total.set(of_rows[i].times_plus(of_columns[j], total.get()))
                kernel.barrier()

            # Through an array, so that the epilogue is written once.
            tile = kernel.scratch(dtype, tall * wide)
            for number, total in enumerate(totals.values()):
                kernel.store(tile, number, total.get())
            with kernel.loops([tall, wide]) as (i, j):
                row, column = top + i * _SIDE + y, edge + j * _SIDE + x
                is_inside = kernel.number(row) < kernel.number(rows)
                with kernel.when(is_inside & (kernel.number(column) < kernel.number(columns))):
                    element = kernel.load(tile, i * wide + j)
                    give([*at, *kernel.unravel(row, row_shape), column], element)

    return nest


def _innermost(method: Method, value: Value) -> int:
    return next((axis for axis in reversed(method.order(value)) if value.shape[axis] != 1), 0)
