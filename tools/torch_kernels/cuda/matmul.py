"""The tiled matmul for a GPU.

A thread block computes a tile of the result. It stages both matrices through shared memory, a few
terms at a time, and each of its threads keeps a few rows and columns in registers.
"""

import itertools
from collections.abc import Callable

from torch_kernels.cuda.kernel import CudaKernel
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Buffer, Emit, Expr, Kernel, LoopNest, Method, Size, Value, Variable
from torch_kernels.ir.sizes import ceil_div, prod

_SIDE = 16  # A block is a square of threads, and takes as many terms at a time.
_MOST_PER_THREAD = 4  # A thread computes at most this many rows, and as many columns.


def tiled_matmul(method: Method, left: Value, right: Value, batch_axes: int) -> LoopNest:
    """Returns a loop nest as `cpu.matmul.tiled_matmul` does. Both matrices may be lazy."""
    dtype, depth_axes = compute_dtype(left.dtype), right.rank - batch_axes - 1
    batch, row_shape = left.shape[:batch_axes], left.shape[batch_axes:-depth_axes]
    depth_shape, columns = left.shape[-depth_axes:], right.shape[-1]
    rows, terms = prod(row_shape), prod(depth_shape)
    left = method.reusable(left)
    right = method.reusable(right).expand([*batch, *depth_shape, columns])
    tall, wide = (
        min(ceil_div(max(method.ranges.large(each), 1), _SIDE), _MOST_PER_THREAD)
        for each in (rows, columns)
    )
    # Neighbouring threads should read neighbouring addresses.
    terms_are_adjacent = (
        _innermost(method, left) >= left.rank - depth_axes,
        _innermost(method, right) < right.rank - 1,
    )

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CudaKernel)
        counts = [*batch, ceil_div(rows, tall * _SIDE), ceil_div(columns, wide * _SIDE)]
        with kernel.blocks(counts, _SIDE**2) as ((*at, down, across), thread):
            y, x = kernel.unravel(thread, [_SIDE, _SIDE])
            top, edge = down * tall * _SIDE, across * wide * _SIDE

            def of_left(row: Size, term: Size) -> Expr:
                place = [*kernel.unravel(row, row_shape), *kernel.unravel(term, depth_shape)]
                return left.load(kernel, [*at, *place])

            def of_right(column: Size, term: Size) -> Expr:
                return right.load(kernel, [*at, *kernel.unravel(term, depth_shape), column])

            def stage(
                read: Callable[[Size, Size], Expr],
                span: tuple[Size, int, Size],
                first_term: Size,
                is_adjacent: bool,
            ) -> Buffer:
                """Copies a zero-padded tile to shared memory, skewed to avoid bank conflicts."""
                start, per_thread, length = span
                staged = kernel.shared(dtype, per_thread * _SIDE * (_SIDE + 1))
                line, term = (y, x) if is_adjacent else (x, y)
                for own in (line + each * _SIDE for each in range(per_thread)):
                    value = Variable(kernel, dtype, 1, 0)
                    is_inside = kernel.is_below(start + own, length)
                    is_inside &= kernel.is_below(first_term + term, terms)
                    with kernel.when(is_inside):
                        value.set(read(start + own, first_term + term))
                    kernel.store(staged, own * (_SIDE + 1) + term, value.get())
                return staged

            cells = list(itertools.product(range(tall), range(wide)))
            totals = {cell: Variable(kernel, dtype, 1, 0) for cell in cells}
            with kernel.loop(ceil_div(terms, _SIDE)) as step:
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
                        total.set(of_rows[i].mul_add(of_columns[j], total.get()))
                kernel.barrier()

            # The totals pass through an array, so that the epilogue is generated once.
            tile = kernel.scratch(dtype, tall * wide)
            for number, total in enumerate(totals.values()):
                kernel.store(tile, number, total.get())
            with kernel.loops([tall, wide]) as (i, j):
                row, column = top + i * _SIDE + y, edge + j * _SIDE + x
                with kernel.when(kernel.is_below(row, rows) & kernel.is_below(column, columns)):
                    element = kernel.load(tile, i * wide + j)
                    emit([*at, *kernel.unravel(row, row_shape), column], element)

    return loop_nest


def _innermost(method: Method, value: Value) -> int:
    return next((axis for axis in reversed(method.order(value)) if value.shape[axis] != 1), 0)
