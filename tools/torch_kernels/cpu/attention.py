"""Fused attention on a CPU. It takes a few queries at a time, so that scores stay in the cache."""

import math
from collections.abc import Callable

from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.matmul import Pointer, Tiling, knob_choices, lanes_of, multiply_tile, panels
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Size, Value
from torch_kernels.ir.rows import Row, Term
from torch_kernels.ir.sizes import ceil_div, prod, quotient
from torch_kernels.ir.target import Attention
from torch_kernels.ir.values import broadcast_index
from torch_kernels.ir.vector_math import exp


def fused_attention(method: Method, cpu: Cpu, attention: Attention) -> Value:
    out, queries, keys, values = attention.out, attention.queries, attention.keys, attention.values
    *batch, rows, columns = out.shape
    (length, depth), dtype = keys.shape[-2:], compute_dtype(out.dtype)
    default = {"vectors": 2, "fewer_rows": 0, "unroll": 4}
    knobs = {knob: each for knob, each in knob_choices(cpu).items() if knob in default}
    schedule = {"block_kb": 0, "prefetch": 0, **method.scheduler.choose(knobs, default)}
    tiling, lanes = Tiling.of(schedule, cpu), lanes_of(cpu.lanes, dtype)
    height, width = min(tiling.rows, method.ranges.upper_bound(rows)), lanes * tiling.vectors
    key_panels, value_panels = ceil_div(length, width), ceil_div(columns, width)

    queries = method.materialize(method.cast(queries, dtype)).expand([*batch, rows, depth])
    keys, values = (panels(method, x, x.rank - 2, width) for x in (keys.transposed(), values))

    def panel_of(packed: Value, item: Index, panel: Size) -> Pointer:
        if attention.enable_gqa:
            item = [*item[:-1], quotient(item[-1], batch[-1] // packed.shape[-4])]
        return Pointer.to(packed, [*broadcast_index(packed.shape[:-3], item), panel])

    def softmax_row(kernel: Kernel, scores: Pointer, query: Index) -> Expr:
        """Turns a row of scores into weights, and returns what to scale their sum by."""

        def in_place(update: Callable[[Expr, Index], Expr]) -> Term:
            def term(at: Index) -> Expr:
                new = update(kernel.load(scores.buffer, scores.offset + at[0]), at)
                kernel.store(scores.buffer, scores.offset + at[0], new)
                return new

            return term

        row = Row(kernel, [length], [0], [0], 1)
        masked = in_place(lambda score, at: attention.score(kernel, score, [*query, *at]))
        maximum = row.reduce(masked, Expr.maximum, dtype, -math.inf)
        # As in PyTorch, a query that sees no key gives zeros.
        sees_none = maximum.equals(-math.inf)
        maximum = sees_none.select(0, maximum)
        total = row.sum(in_place(lambda score, _: exp(score - maximum)), dtype)
        return sees_none.select(0, 1 / total)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        assert isinstance(kernel, CpuKernel)
        work = prod(batch) * rows * length * (depth + columns)
        with kernel.parallel_loops([*batch, ceil_div(rows, height)], work) as (*item, tile):
            first, stride = tile * height, key_panels * width
            present = kernel.at_most(rows - first, height)
            scores = kernel.scratch(dtype, height * stride)
            factors = kernel.scratch(dtype, height)
            sums = Pointer(kernel.scratch(dtype, height * width), 0)
            # Rows past the end repeat the last one.
            numbers = [kernel.at_most(row, present - 1) for row in range(height)]
            starts = [Pointer.to(queries, [*item, first + number]) for number in numbers]
            with kernel.outlined(), kernel.loop(key_panels) as panel:
                terms, result = [(depth, queries.strides()[-1])], Pointer(scores, panel * width)
                right = panel_of(keys, item, panel)
                multiply_tile(kernel, starts, terms, right, result, stride, tiling)
            with kernel.loop(present) as row:
                factor = softmax_row(kernel, Pointer(scores, row * stride), [*item, first + row])
                kernel.store(factors, row, factor)
            starts = [Pointer(scores, number * stride) for number in numbers]
            with kernel.loop(value_panels) as panel:
                right = panel_of(values, item, panel)
                with kernel.outlined():
                    multiply_tile(kernel, starts, [(length, 1)], right, sums, width, tiling)
                count = kernel.chunk_length(panel * width, columns, width)
                with kernel.loop(present) as row:
                    factor = kernel.load(factors, row)
                    for column, _ in kernel.vectors(count, lanes):
                        element = kernel.load(sums.buffer, row * width + column) * factor
                        emit([*item, first + row, panel * width + column], element)

    # Heads are adjacent in memory, since the next operator nearly always merges them.
    order = [0, 2, 1, 3] if len(out.shape) == 4 else []
    return method.loop_nest(out.shape, out.dtype, loop_nest, order)
