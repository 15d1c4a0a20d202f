"""Fused attention on a CPU. It takes a few queries at a time, so that scores stay in the cache."""

import math
from collections.abc import Callable

from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.microkernel import (
    Microkernel,
    PackedMatrices,
    Pointer,
    RowTiles,
    Tiling,
    knob_choices,
    scratch,
)
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.schedules import Schedule
from torch_kernels.ir.sizes import ceil_div, prod, quotient
from torch_kernels.ir.target import Attention
from torch_kernels.ir.vector_math import exp_of_negative


def attention_schedule(method: Method, cpu: Cpu) -> Schedule:
    default = {"vectors": 2, "fewer_rows": 0, "unroll": 4}
    knobs = {knob: each for knob, each in knob_choices(cpu).items() if knob in default}
    return {"block_kb": 0, "prefetch": 0, **method.scheduler.choose(knobs, default)}


def fused_attention(method: Method, cpu: Cpu, attention: Attention, schedule: Schedule) -> Value:
    out, queries = attention.out, attention.queries
    *batch, rows, columns = out.shape
    (length, depth), dtype = attention.keys.shape[-2:], compute_dtype(out.dtype)
    queries = method.materialize(method.cast(queries, dtype)).expand([*batch, rows, depth])
    keys, values = (
        PackedMatrices.of(method, x, x.rank - 2)
        for x in (attention.keys.transposed(), attention.values)
    )
    tiling = Tiling.of(schedule, cpu, min(keys.lanes(cpu), values.lanes(cpu)))
    tiles = RowTiles(rows, min(tiling.rows, max(method.ranges.upper_bound(rows), 1)))
    width, softmax_lanes = tiling.width, 2 * tiling.lanes
    stride = ceil_div(length, width) * width + softmax_lanes

    def columns_of(kernel: Kernel, right: PackedMatrices, item: Index, tile: Size) -> list[Pointer]:
        if attention.enable_gqa:
            item = [*item[:-1], quotient(item[-1], batch[-1] // right.panels.shape[-4])]
        return right.pointers(kernel, item[len(item) - right.batch_axes :], tile, tiling)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CpuKernel)
        work = prod(batch) * rows * length * (depth + columns)
        with kernel.on_each_thread([*batch, tiles.count], work):
            scores = scratch(kernel, dtype, tiles.height * stride)
            with kernel.parallel_loops([*batch, tiles.count], work) as (*item, tile):
                first = tiles.start(kernel, tile)
                count = tiles.start(kernel, tile + 1) - first
                for numbers in tiles.each_height(kernel, count):
                    starts = [Pointer.to(queries, [*item, first + n]) for n in numbers]
                    with kernel.loop(ceil_div(length, width)) as panel:
                        Microkernel(tiling, [(depth, queries.strides()[-1])], keys.width).write(
                            kernel,
                            starts,
                            columns_of(kernel, keys, item, panel),
                            [scores + n * stride + panel * width for n in range(len(numbers))],
                        )
                factors = scratch(kernel, dtype, tiles.height)
                with kernel.outlined():
                    with kernel.loop(count) as n:
                        _mask(
                            kernel,
                            attention,
                            scores + n * stride,
                            [*item, first + n],
                            softmax_lanes,
                        )
                    _softmax(
                        kernel, lambda n: scores + n * stride, count, length, factors, softmax_lanes
                    )
                sums = scratch(kernel, dtype, tiles.height * width)
                with kernel.loop(ceil_div(columns, width)) as panel:
                    for numbers in tiles.each_height(kernel, count):
                        Microkernel(tiling, [(length, 1)], values.width).write(
                            kernel,
                            [scores + n * stride for n in numbers],
                            columns_of(kernel, values, item, panel),
                            [sums + n * width for n in range(len(numbers))],
                        )
                    with kernel.loop(count) as n:
                        for at, _ in kernel.chunk_vectors(panel * width, columns, width):
                            element = sums.load(kernel, n * width + at) * factors.load(kernel, n)
                            emit([*item, first + n, panel * width + at], element)

    # Heads are adjacent in memory, since the next operator nearly always merges them.
    order = [0, 2, 1, 3] if len(out.shape) == 4 else []
    return method.loop_nest(out.shape, out.dtype, loop_nest, order)


def _mask(kernel: Kernel, attention: Attention, row: Pointer, query: Index, lanes: int) -> None:
    """Scales and masks a row of scores, and pads it so that softmax can take whole vectors."""
    length = attention.keys.shape[-2]
    for at, _ in kernel.vectors(length):
        row.store(kernel, at, attention.score(kernel, row.load(kernel, at), [*query, at]))
    row.store(kernel, length + kernel.lane(lanes), kernel.number(-math.inf, row.buffer.dtype))


def greater(first: Expr, second: Expr) -> Expr:
    """Returns the greater score. It need not keep a NaN, which reaches the sum anyway."""
    return (first > second).select(first, second)


def softmax_offset(best: Expr) -> Expr:
    """Returns what to subtract from scores, given their greatest, which may be minus infinity."""
    return best.equals(-math.inf).select(0, best)


def _softmax(
    kernel: Kernel,
    row_at: Callable[[Size], Pointer],
    rows: Size,
    length: Size,
    factors: Pointer,
    lanes: int,
) -> None:
    """Turns scores into weights in place. `factors` gets what to scale each row's weights by."""
    dtype, lane = factors.buffer.dtype, kernel.lane(lanes)

    with kernel.loop(rows) as n:
        best = Variable(kernel, dtype, lanes, -math.inf)
        with kernel.loop(ceil_div(length, lanes)) as step:
            best.set(greater(row_at(n).load(kernel, step * lanes + lane), best.get()))
        maximum = best.get().reduce_lanes(greater)
        factors.store(kernel, n, softmax_offset(maximum))
    with kernel.loop(rows) as n:
        total, maximum = Variable(kernel, dtype, lanes, 0), factors.load(kernel, n)
        with kernel.loop(ceil_div(length, lanes)) as step:
            weight = exp_of_negative(row_at(n).load(kernel, step * lanes + lane) - maximum)
            row_at(n).store(kernel, step * lanes + lane, weight)
            total.set(total.get() + weight)
        # As in PyTorch, a query that sees no key gives zeros.
        summed = total.get().reduce_lanes(Expr.__add__)
        factors.store(kernel, n, summed.equals(0).select(0, 1 / summed))
