"""Attention over a KV cache on a CPU. It reads the cache in place, and only the keys in use.

A column is one query of one head. Heads that share their keys (grouped-query attention) share a
tile of columns, and so read those keys once. cache_prefill.py and cache_decode.py compute a tile.
With few columns, threads split the keys, and a second kernel joins their sums (flash decoding).
"""

import functools

import torch

from torch_kernels.cpu.attention import greater, softmax_offset
from torch_kernels.cpu.cache_decode import Decode
from torch_kernels.cpu.cache_prefill import Prefill
from torch_kernels.cpu.cache_task import Task
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.key_ranges import key_ranges
from torch_kernels.ir import Expr, Index, Kernel, Method, Size, Value
from torch_kernels.ir.method import EXPENSIVE
from torch_kernels.ir.sizes import ceil_div, equal, is_static, prod, quotient
from torch_kernels.ir.target import Attention
from torch_kernels.ir.vector_math import exp_of_negative

_SPLITS = 4


def is_eligible(method: Method, attention: Attention) -> bool:
    """Returns whether the keys and values are state, in (batch, heads, length, channels)."""
    out, keys, values = attention.out, attention.keys, attention.values
    stored = (each.origin.stored for each in (keys, values))
    return (
        all(x.buffer and x.buffer in method.state and x.rank == 4 for x in stored)
        and out.dtype is not torch.float64
        and len(out.shape) == 4
        and is_static(out.shape[1], keys.shape[1], keys.shape[3], values.shape[3])
        and all(map(equal, keys.shape[:2], values.shape[:2]))
    )


def cache_attention(method: Method, cpu: Cpu, attention: Attention, unroll: int) -> Value:
    batch, heads, rows, channels = attention.out.shape
    group, (length, depth) = heads // attention.keys.shape[1], attention.keys.shape[2:]
    most_columns = method.ranges.upper_bound(rows * group)
    writer: Decode | Prefill = Prefill(cpu, most_columns, unroll)
    if Decode.is_eligible(cpu, attention):
        writer = Decode(cpu, group, unroll)
    width = writer.columns
    splits = _SPLITS if most_columns <= width else 1
    # The splits come first, so that threads get equal work from sequences of unequal lengths.
    counts = [splits, batch, heads // group, ceil_div(rows * group, width)]
    # Each task leaves its columns' sums, their greatest scores, and their total weights.
    order = [0, 1, 2, 3, 5, 4] if isinstance(writer, Decode) else []
    partial = Value.allocate(torch.float32, [*counts, channels + 2, width], order)
    queries = method.materialize(method.cast(attention.queries, torch.float32))
    queries = queries.expand([batch, heads, rows, depth])
    ranges = key_ranges(method, attention)

    kernel = method.kernel()
    assert isinstance(kernel, CpuKernel)
    work = prod(counts[1:]) * length * channels * 2 * max(width, 8)
    with kernel.on_each_thread(counts, work):
        memory = writer.allocate(kernel, attention, ceil_div(length, splits))
        with kernel.parallel_loops(counts, work) as index:
            writer.write(Task(kernel, attention, queries, ranges, partial, index), memory)
    method.call(kernel, partial)

    def joined(kernel: Kernel, index: Index) -> Expr:
        item, head, row, channel = index
        shared = quotient(head, group)
        column = row * group + head - shared * group
        tile = 0 if counts[-1] == 1 else quotient(column, width)

        def parts(at: Size) -> list[Expr]:
            places = ([x, item, shared, tile, at, column - tile * width] for x in range(splits))
            return [partial.load(kernel, each) for each in places]

        sums, totals = parts(channel), parts(channels + 1)
        if splits > 1:
            best = softmax_offset(functools.reduce(greater, parts(channels)))
            factors = [exp_of_negative(each - best) for each in parts(channels)]
            sums, totals = (list(map(Expr.__mul__, x, factors)) for x in (sums, totals))
        total = functools.reduce(Expr.__add__, totals)
        # As in PyTorch, a query that sees no key gives zeros.
        result = functools.reduce(Expr.__add__, sums) * total.equals(0).select(0, 1 / total)
        return result.to(attention.out.dtype)

    # Heads are adjacent in memory, since the next operator nearly always merges them.
    out = attention.out
    return method.materialize(method.compute(out.shape, out.dtype, joined, EXPENSIVE, [0, 2, 1, 3]))
