"""Attention over a KV cache on a CPU. It reads the cache in place, and only the keys in use.

Packing a cache for each token would cost more than the attention. So keys and values are the left
side of both matmuls, which may have any layout, and the vectors run along the queries:

    scores[key, column] = keys @ queries.T
    sums[channel, column] = values.T @ softmax(scores)

A column is one query of one head. Heads that share their keys (grouped-query attention) share a
tile of columns, and so read those keys once. Softmax is computed online, a block of keys at a time.
With few columns, threads split the keys, and a second kernel joins their sums (flash decoding).
"""

import functools
import math

import torch

from torch_kernels.cpu.attention import greater, softmax_offset
from torch_kernels.cpu.kernel import Cpu, CpuKernel
from torch_kernels.cpu.microkernel import (
    CACHE_LINE,
    Microkernel,
    Pointer,
    RowTiles,
    Tiling,
    scratch,
)
from torch_kernels.ir import Expr, Index, Kernel, Method, Size, Value, Variable
from torch_kernels.ir.method import EXPENSIVE
from torch_kernels.ir.sizes import ceil_div, equal, is_static, prod, quotient
from torch_kernels.ir.target import Attention
from torch_kernels.ir.vector_math import exp_of_negative

_BLOCK = 48  # So many keys and values stay in the L1 cache. Each tile height divides it.
_SPLITS = 4
# A score plus such a mask gets a weight of exactly 0. transformers masks with the lowest float.
_HIDDEN = torch.finfo(torch.float32).min / 2


def is_eligible(method: Method, attention: Attention) -> bool:
    """Returns whether the keys and values are state, in (batch, heads, length, channels)."""
    out, keys, values = attention.out, attention.keys, attention.values
    return (
        all(x.buffer and x.buffer in method.state and x.rank == 4 for x in (keys, values))
        and out.dtype is not torch.float64
        and len(out.shape) == 4
        and is_static(out.shape[1], keys.shape[1], keys.shape[3], values.shape[3])
        and all(map(equal, keys.shape[:2], values.shape[:2]))
    )


def cache_attention(method: Method, cpu: Cpu, attention: Attention, unroll: int) -> Value:
    batch, heads, rows, channels = attention.out.shape
    group = heads // attention.keys.shape[1]
    most_columns = method.ranges.upper_bound(rows * group)
    lanes = min(cpu.lanes, 8) if most_columns <= 8 else cpu.lanes
    vectors = 1 if most_columns <= lanes else 2
    height = 6 if vectors == 2 and cpu.registers <= 16 else 8
    tiling = Tiling(height, vectors, lanes, unroll, block_kb=0, prefetch=0)
    splits = _SPLITS if most_columns <= tiling.width else 1
    counts = [batch, heads // group, ceil_div(rows * group, tiling.width), splits]
    # Each task leaves its columns' sums, their greatest scores, and their total weights.
    partial = Value.allocate(torch.float32, [*counts, channels + 2, tiling.width])
    queries = method.materialize(method.cast(attention.queries, torch.float32))
    queries = queries.expand([batch, heads, rows, queries.shape[-1]])
    ranges = _key_ranges(method, attention)

    kernel = method.kernel()
    assert isinstance(kernel, CpuKernel)
    work = prod(counts[:3]) * attention.keys.shape[2] * channels * 2 * tiling.width
    with kernel.on_each_thread(counts, work):
        scores = scratch(kernel, torch.float32, _BLOCK * tiling.width)
        with kernel.parallel_loops(counts, work) as task:
            writer = _Task(kernel, attention, tiling, task, Pointer.to(partial, task))
            writer.write(queries, ranges, splits, scores)
    method.call(kernel, partial)

    def joined(kernel: Kernel, index: Index) -> Expr:
        item, head, row, channel = index
        shared = quotient(head, group)
        column = row * group + head - shared * group
        tile = quotient(column, tiling.width)

        def parts(at: Size) -> list[Expr]:
            places = (
                [item, shared, tile, x, at, column - tile * tiling.width] for x in range(splits)
            )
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


class _Task:
    """Writes the code for one tile of columns and one share of their keys."""

    def __init__(
        self, kernel: CpuKernel, attention: Attention, tiling: Tiling, task: Index, sums: Pointer
    ) -> None:
        self.kernel, self.attention, self.tiling, self.sums = kernel, attention, tiling, sums
        self.item, self.shared_head, self.tile, self.split = task
        batch, heads, self.rows, self.channels = attention.out.shape
        self.group = heads // attention.keys.shape[1]
        self.keys, self.values = (
            x.expand([batch, *x.shape[1:]]) for x in (attention.keys, attention.values)
        )

    def write(self, queries: Value, ranges: Value, splits: int, scores: Pointer) -> None:
        kernel, width, depth = self.kernel, self.tiling.width, self.keys.shape[-1]
        packed = scratch(kernel, torch.float32, depth * width)
        low, high = (Variable(kernel, torch.int64, 1, x) for x in (2**62, 0))
        with kernel.loop(depth) as channel:
            packed.store(kernel, channel * width + kernel.lane(width), kernel.number(0))
        with kernel.loop(kernel.at_most(self._columns_left(), width)) as column:
            query = self._query(column)
            low.set(low.get().minimum(ranges.load(kernel, [*query, 0]).to(torch.int64)))
            high.set(high.get().maximum(ranges.load(kernel, [*query, 1]).to(torch.int64)))
            with kernel.loop(depth) as channel:
                packed.store(
                    kernel, channel * width + column, queries.load(kernel, [*query, channel])
                )
        share = (high.get() - low.get() + (splits - 1)) / splits
        start = low.get() + share * kernel.number(self.split)
        first, count = map(kernel.as_index, (start, (high.get() - start).clamp(0, share)))

        lane = kernel.lane(width)
        with kernel.loop(self.channels) as channel:
            self.sums.store(kernel, channel * width + lane, kernel.number(0))
        best, total = (Variable(kernel, torch.float32, width, x) for x in (-math.inf, 0))
        with kernel.loop(ceil_div(count, _BLOCK)) as block:
            key, length = first + block * _BLOCK, kernel.at_most(count - block * _BLOCK, _BLOCK)
            self._score(packed, key, length, scores)
            self._softmax(key, length, scores, best, total)
            self._add_values(key, length, scores)
        self.sums.store(kernel, self.channels * width + lane, best.get())
        self.sums.store(kernel, (self.channels + 1) * width + lane, total.get())

    def _columns_left(self) -> Size:
        return self.rows * self.group - self.tile * self.tiling.width

    def _query(self, column: Size) -> Index:
        """Returns the (item, head, row) of a column of the tile, or of a vector of columns."""
        row, head = self.kernel.unravel(
            self.tile * self.tiling.width + column, [self.rows, self.group]
        )
        return [self.item, self.shared_head * self.group + head, row]

    def _vectors(self, matrix: Pointer) -> list[Pointer]:
        return [matrix + n * self.tiling.lanes for n in range(self.tiling.vectors)]

    def _at(self, cache: Value, key: Size) -> Pointer:
        return Pointer.to(cache, [self.item, self.shared_head, key])

    def _score(self, queries: Pointer, first: Size, length: Size, scores: Pointer) -> None:
        kernel, height, width = self.kernel, self.tiling.rows, self.tiling.width
        depth = [(self.keys.shape[-1], self.keys.strides()[-1])]
        with kernel.loop(ceil_div(length, height)) as tile, kernel.outlined():
            # Keys past the end repeat the last one.
            keys = [first + kernel.at_most(tile * height + n, length - 1) for n in range(height)]
            with kernel.loop(height) as n:
                self._prefetch(self.keys, first + tile * height + n + _BLOCK)
                self._prefetch(self.values, first + tile * height + n)
            Microkernel(self.tiling, depth, width).write(
                kernel,
                [self._at(self.keys, key) for key in keys],
                self._vectors(queries),
                [scores + (tile * height + n) * width for n in range(height)],
            )

    def _prefetch(self, cache: Value, key: Size) -> None:
        """The matmuls read across rows, which the CPU's own prefetcher does not foresee."""
        start = self._at(cache, key)
        if cache.strides()[-1] == 1:
            for channel in range(0, cache.shape[-1], CACHE_LINE // cache.dtype.itemsize):
                self.kernel.prefetch(start.buffer, start.offset + channel)

    def _softmax(
        self, first: Size, length: Size, scores: Pointer, best: Variable, total: Variable
    ) -> None:
        """Turns a block's scores into weights, and rescales what earlier blocks have summed."""
        kernel, width = self.kernel, self.tiling.width
        lane, before = kernel.lane(width), best.get()
        # Columns past the end take the mask of the last one.
        query = self._query(kernel.at_most(lane, self._columns_left() - 1))
        with kernel.loop(length) as n:
            score = scores.load(kernel, n * width + lane)
            score = self.attention.score(kernel, score, [*query, first + n])
            scores.store(kernel, n * width + lane, score)
            best.set(greater(score, best.get()))
        offset = softmax_offset(best.get())
        factor = exp_of_negative(before - offset)
        total.set(total.get() * factor)
        with kernel.loop(length) as n:
            weight = exp_of_negative(scores.load(kernel, n * width + lane) - offset)
            scores.store(kernel, n * width + lane, weight)
            total.set(total.get() + weight)
        with kernel.loop(self.channels) as channel:
            at = channel * width + lane
            self.sums.store(kernel, at, self.sums.load(kernel, at) * factor)

    def _add_values(self, first: Size, length: Size, weights: Pointer) -> None:
        kernel, width = self.kernel, self.tiling.width
        *_, key_stride, channel_stride = self.values.strides()
        tiles = RowTiles(self.channels, self.tiling.rows)
        with kernel.loop(tiles.count) as tile:
            start = tiles.start(kernel, tile)
            for numbers in tiles.each_height(kernel, tiles.start(kernel, tile + 1) - start):
                Microkernel(self.tiling, [(length, key_stride)], width).write(
                    kernel,
                    [self._at(self.values, first) + (start + n) * channel_stride for n in numbers],
                    self._vectors(weights),
                    [self.sums + (start + n) * width for n in numbers],
                    accumulate=True,
                )


def _key_ranges(method: Method, attention: Attention) -> Value:
    """Returns (item, head, row, 2): where the keys that each query can see start and end."""
    shape, length = [*attention.out.shape[:-1], 2], attention.keys.shape[-2]
    if not attention.mask:

        def unmasked(kernel: Kernel, index: Index) -> Expr:
            end = kernel.at_most(index[2] + 1, length) if attention.is_causal else length
            return kernel.number(end * index[3])

        return method.compute(shape, torch.int64, unmasked)
    # A mask is scanned once for all the heads and layers that share it.
    mask = attention.mask
    for axis, stride in enumerate(mask.strides()[:-1]):
        mask = mask.slice(axis, 0, 1) if stride == 0 else mask
    key = _key_ranges, mask.buffer, mask.shape, mask.address([0] * 4), *mask.strides()
    shared = {} if method.is_in_branch else method.shared
    if key not in shared:
        shared[key] = _scan(method, mask)
    return shared[key].expand(shape)


def _scan(method: Method, mask: Value) -> Value:
    *outer, length = mask.shape
    ranges, kernel = Value.allocate(torch.int32, [*outer, 2]), method.kernel()
    with kernel.parallel_loops(outer, mask.numel) as query:
        end = kernel.number(length, torch.int32)
        low, high = (Variable(kernel, torch.int32, 1, x) for x in (2**31 - 1, -1))
        with kernel.loop(length) as key:
            entry, number = mask.load(kernel, [*query, key]), kernel.number(key, torch.int32)
            is_seen = entry if mask.dtype is torch.bool else ~(entry <= _HIDDEN)
            low.set(low.get().minimum(is_seen.select(number, 2**31 - 1)))
            high.set(high.get().maximum(is_seen.select(number, -1)))
        # If a float mask hides every key, they all count alike.
        sees_none = high.get() < 0
        ranges.store(kernel, [*query, 0], sees_none.select(0, low.get()))
        ranges.store(kernel, [*query, 1], sees_none.select(end, high.get() + 1))
    method.call(kernel, ranges, name="key_ranges")
    return ranges
