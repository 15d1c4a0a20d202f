"""Attention of many queries over a KV cache, with the vectors along the queries.

Packing the cache would cost more than the attention. So keys and values are the left side of both
matmuls, which may have any layout. Softmax is computed online, a block of keys at a time:

    scores[key, column] = keys @ queries.T
    sums[channel, column] = values.T @ softmax(scores)
"""

import math

import torch

from torch_kernels.cpu.attention import greater, softmax_offset
from torch_kernels.cpu.cache_task import Task
from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.microkernel import Microkernel, Pointer, RowTiles, Tiling, scratch
from torch_kernels.ir import Kernel, Size, Value, Variable
from torch_kernels.ir.sizes import ceil_div
from torch_kernels.ir.target import Attention
from torch_kernels.ir.vector_math import exp_of_negative

_BLOCK = 48  # So many keys and values stay in the L1 cache. Each tile height divides it.


class Prefill:
    def __init__(self, cpu: Cpu, most_columns: int, unroll: int) -> None:
        lanes = min(cpu.lanes, 8) if most_columns <= 8 else cpu.lanes
        vectors = 1 if most_columns <= lanes else 2
        height = 6 if vectors == 2 and cpu.registers <= 16 else 8
        self._tiling = Tiling(height, vectors, lanes, unroll, block_kb=0, prefetch=0)
        self.columns = self._tiling.width

    def allocate(self, kernel: Kernel, attention: Attention, most_keys: Size) -> Pointer:
        """Returns a thread's room for a block's scores, its queries, and its keys or values."""
        depth = attention.keys.shape[-1]
        widest = max(depth, attention.values.shape[-1])
        return scratch(kernel, torch.float32, (_BLOCK + depth) * self.columns + _BLOCK * widest)

    def write(self, task: Task, scores: Pointer) -> None:
        kernel, width, depth = task.kernel, self.columns, task.keys.shape[-1]
        queries, lane = scores + _BLOCK * width, kernel.lane(width)
        with kernel.loop(depth) as channel:
            queries.store(kernel, channel * width + lane, kernel.number(0))
        with kernel.loop(kernel.at_most(task.columns_left, width)) as column:
            query = task.query(column)
            with kernel.loop(depth) as channel:
                element = task.queries.load(kernel, [*query, channel])
                queries.store(kernel, channel * width + column, element)
        with kernel.loop(task.channels) as channel:
            task.sums.store(kernel, channel * width + lane, kernel.number(0))

        best, total = (Variable(kernel, torch.float32, width, x) for x in (-math.inf, 0))
        with kernel.loop(ceil_div(task.key_count, _BLOCK)) as block:
            first = task.first_key + block * _BLOCK
            length = kernel.at_most(task.key_count - block * _BLOCK, _BLOCK)
            keys, values = (x.slice(0, first, length) for x in (task.keys, task.values))
            room = queries + depth * width
            self._score(task, queries, _in_float32(kernel, keys, room), first, scores)
            self._softmax(task, first, length, scores, best, total)
            self._add_values(task, _in_float32(kernel, values, room), scores)
        task.sums.store(kernel, task.channels * width + lane, best.get())
        task.sums.store(kernel, (task.channels + 1) * width + lane, total.get())

    def _vectors(self, matrix: Pointer) -> list[Pointer]:
        return [matrix + n * self._tiling.lanes for n in range(self._tiling.vectors)]

    def _score(
        self, task: Task, queries: Pointer, keys: Value, first: Size, scores: Pointer
    ) -> None:
        kernel, height, width = task.kernel, self._tiling.rows, self.columns
        length, depth = keys.shape
        with kernel.loop(ceil_div(length, height)) as tile, kernel.outlined():
            # Keys past the end repeat the last one.
            numbers = [kernel.at_most(tile * height + n, length - 1) for n in range(height)]
            # The matmuls read across rows, which the CPU's own prefetcher does not foresee.
            with kernel.loop(height) as n:
                task.prefetch(task.keys, first + tile * height + n + _BLOCK)
                task.prefetch(task.values, first + tile * height + n)
            Microkernel(self._tiling, [(depth, keys.strides()[-1])], width).write(
                kernel,
                [Pointer.to(keys, [each]) for each in numbers],
                self._vectors(queries),
                [scores + (tile * height + n) * width for n in range(height)],
            )

    def _softmax(
        self,
        task: Task,
        first: Size,
        length: Size,
        scores: Pointer,
        best: Variable,
        total: Variable,
    ) -> None:
        """Turns a block's scores into weights, and rescales what earlier blocks have summed."""
        kernel, width = task.kernel, self.columns
        lane, before = kernel.lane(width), best.get()
        # Columns past the end take the mask of the last one.
        query = task.query(kernel.at_most(lane, task.columns_left - 1))
        with kernel.loop(length) as n:
            score = scores.load(kernel, n * width + lane)
            score = task.attention.score(kernel, score, [*query, first + n])
            scores.store(kernel, n * width + lane, score)
            best.set(greater(score, best.get()))
        offset = softmax_offset(best.get())
        factor = exp_of_negative(before - offset)
        total.set(total.get() * factor)
        with kernel.loop(length) as n:
            weight = exp_of_negative(scores.load(kernel, n * width + lane) - offset)
            scores.store(kernel, n * width + lane, weight)
            total.set(total.get() + weight)
        with kernel.loop(task.channels) as channel:
            at = channel * width + lane
            task.sums.store(kernel, at, task.sums.load(kernel, at) * factor)

    def _add_values(self, task: Task, values: Value, weights: Pointer) -> None:
        kernel, width = task.kernel, self.columns
        depth, tiles = (
            [(values.shape[0], values.strides()[0])],
            RowTiles(task.channels, self._tiling.rows),
        )
        with kernel.loop(tiles.count) as tile:
            start = tiles.start(kernel, tile)
            for numbers in tiles.each_height(kernel, tiles.start(kernel, tile + 1) - start):
                Microkernel(self._tiling, depth, width).write(
                    kernel,
                    [Pointer.to(values, [0, start + n]) for n in numbers],
                    self._vectors(weights),
                    [task.sums + (start + n) * width for n in numbers],
                    accumulate=True,
                )


def _in_float32(kernel: Kernel, block: Value, room: Pointer) -> Value:
    """Converts a block of a half type in vectors. The matmul would convert number by number."""
    if block.dtype is torch.float32:
        return block
    length, channels = block.shape
    copy = Value(
        block.shape, torch.float32, lambda at: room.offset + at[0] * channels + at[1], room.buffer
    )
    with kernel.loop(length) as key:
        for channel, _ in kernel.vectors(channels):
            copy.store(kernel, [key, channel], block.load(kernel, [key, channel]))
    return copy
