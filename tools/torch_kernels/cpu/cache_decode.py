"""Attention of one new token over a KV cache, with the vectors along each key's channels.

It waits for memory, so it reads all its keys in order, and then all its values:

    scores[column, key] = queries @ keys.T
    sums[column, channel] = softmax(scores) @ values
"""

import math
from collections.abc import Iterator, Sequence

import torch

from torch_kernels.cpu.attention import greater, softmax_offset
from torch_kernels.cpu.cache_task import Task
from torch_kernels.cpu.kernel import Cpu
from torch_kernels.cpu.microkernel import Microkernel, Pointer, Tiling, scratch
from torch_kernels.ir import Expr, Kernel, Size, Variable
from torch_kernels.ir.sizes import ceil_div, quotient
from torch_kernels.ir.target import Attention
from torch_kernels.ir.vector_math import exp_of_negative

_MOST_COLUMNS = 8  # More fill the vectors of cache_prefill.py.
_BLOCK = 8  # Values are summed this many at a time, so that their prefetches are spread evenly.
_KEYS_AT_ONCE = 2
_AHEAD = 32  # How many keys ahead to prefetch.


class Decode:
    def __init__(self, cpu: Cpu, columns: int, unroll: int) -> None:
        self.columns, self._lanes, self._unroll = columns, cpu.lanes, unroll
        self._accumulators = cpu.registers * 3 // 4

    @staticmethod
    def is_eligible(cpu: Cpu, attention: Attention) -> bool:
        _, heads, rows, _ = attention.out.shape
        stored = [each.origin.stored for each in (attention.keys, attention.values)]
        has_vectors = all(x.strides()[-1] == 1 and x.shape[-1] % cpu.lanes == 0 for x in stored)
        return bool(rows == 1 and has_vectors and heads <= _MOST_COLUMNS * stored[0].shape[1])

    def allocate(self, kernel: Kernel, attention: Attention, most_keys: Size) -> Pointer:
        """Returns a thread's room for the scores. Each column has a vector to spare."""
        stride = (ceil_div(most_keys, self._lanes) + 1) * self._lanes
        return scratch(kernel, torch.float32, self.columns * stride)

    def write(self, task: Task, memory: Pointer) -> None:
        kernel, stride = task.kernel, quotient(memory.buffer.length, self.columns)
        scores = [memory + column * stride for column in range(self.columns)]
        with kernel.outlined():
            self._score(task, scores)
        with kernel.outlined(), kernel.loop(self.columns) as column:
            self._softmax(task, column, memory + column * stride)
        with kernel.outlined():
            self._add_values(task, scores)

    def _runs_of_columns(self, vectors: int) -> Iterator[range]:
        """Splits the columns evenly, so that `vectors` sums for each fit in the registers."""
        runs = ceil_div(self.columns, self._accumulators // vectors)
        size = int(ceil_div(self.columns, runs))
        return (range(self.columns)[x : x + size] for x in range(0, self.columns, size))

    def _score(self, task: Task, scores: Sequence[Pointer]) -> None:
        kernel, lanes, lane = task.kernel, self._lanes, task.kernel.lane(self._lanes)
        # Each dot product is first a vector, whose lanes are then summed for many keys at once.
        dots = scratch(kernel, torch.float32, self.columns * lanes * lanes)
        with kernel.loop(ceil_div(task.key_count, lanes)) as block:
            with kernel.loop(lanes // _KEYS_AT_ONCE) as step:
                numbers = [step * _KEYS_AT_ONCE + n for n in range(_KEYS_AT_ONCE)]
                # Keys past the end repeat the last one.
                places = [kernel.at_most(block * lanes + n, task.key_count - 1) for n in numbers]
                for place in places:
                    self._prefetch_after(task, place)
                for columns in self._runs_of_columns(_KEYS_AT_ONCE):
                    totals = self._dot_products(task, columns, places)
                    for column, row in zip(columns, totals, strict=True):
                        for n, total in zip(numbers, row, strict=True):
                            dots.store(kernel, (column * lanes + n) * lanes + lane, total.get())
            for column, row_of_scores in enumerate(scores):
                own = [dots.load(kernel, (column * lanes + n) * lanes + lane) for n in range(lanes)]
                row_of_scores.store(kernel, block * lanes + lane, _sums_of_lanes(own))

    def _prefetch_after(self, task: Task, key: Size) -> None:
        """Prefetches a later key, or one of the first values once the keys run out."""
        kernel, ahead = task.kernel, key + _AHEAD
        is_key = kernel.is_below(ahead, task.key_count)
        with kernel.when(is_key):
            task.prefetch(task.keys, task.first_key + ahead)
        with kernel.when(~is_key):
            task.prefetch(task.values, task.first_key + ahead - task.key_count)

    def _dot_products(
        self, task: Task, columns: range, places: Sequence[Size]
    ) -> list[list[Variable]]:
        kernel = task.kernel
        totals = [
            [Variable(kernel, torch.float32, self._lanes, 0) for _ in places] for _ in columns
        ]
        for channel, _ in kernel.vectors(task.keys.shape[-1]):
            keys = [task.keys.load(kernel, [task.first_key + each, channel]) for each in places]
            for column, row in zip(columns, totals, strict=True):
                query = task.queries.load(kernel, [*task.query(column), channel])
                for key, total in zip(keys, row, strict=True):
                    total.set(query.mul_add(key, total.get()))
        return totals

    def _softmax(self, task: Task, column: Size, scores: Pointer) -> None:
        """Turns a column's scores into weights, and stores their greatest score and their total."""
        kernel, lanes, lane = task.kernel, self._lanes, task.kernel.lane(self._lanes)
        query = task.query(column)
        for at, _ in kernel.vectors(task.key_count):
            index = [*query, task.first_key + at]
            scores.store(kernel, at, task.attention.score(kernel, scores.load(kernel, at), index))
        scores.store(kernel, task.key_count + lane, kernel.number(-math.inf, torch.float32))
        best, total = (Variable(kernel, torch.float32, lanes, x) for x in (-math.inf, 0))
        with kernel.loop(ceil_div(task.key_count, lanes)) as step:
            best.set(greater(scores.load(kernel, step * lanes + lane), best.get()))
        greatest = best.get().reduce_lanes(greater)
        offset = softmax_offset(greatest)
        with kernel.loop(ceil_div(task.key_count, lanes)) as step:
            weight = exp_of_negative(scores.load(kernel, step * lanes + lane) - offset)
            scores.store(kernel, step * lanes + lane, weight)
            total.set(total.get() + weight)
        sums = task.sums + column * (task.channels + 2)
        for channel, _ in kernel.vectors(task.channels):
            sums.store(kernel, channel, kernel.number(0))
        sums.store(kernel, task.channels, greatest)
        sums.store(kernel, task.channels + 1, total.get().reduce_lanes(Expr.__add__))

    def _add_values(self, task: Task, weights: Sequence[Pointer]) -> None:
        kernel, lanes = task.kernel, self._lanes
        fitting = max(self._accumulators // self.columns, 2)
        vectors = max(n for n in (1, 2, 4) if n <= fitting and task.channels % (n * lanes) == 0)
        with kernel.loop(ceil_div(task.key_count, _BLOCK)) as block:
            length = kernel.at_most(task.key_count - block * _BLOCK, _BLOCK)
            with kernel.loop(length) as n:
                task.prefetch(task.values, task.first_key + block * _BLOCK + n + _AHEAD)
            with kernel.loop(task.channels // (vectors * lanes)) as run:
                channel = run * vectors * lanes
                values = Pointer.to(task.values, [task.first_key + block * _BLOCK, channel])
                for columns in self._runs_of_columns(vectors):
                    tiling = Tiling(len(columns), vectors, lanes, self._unroll, 0, 0)
                    Microkernel(tiling, [(length, 1)], task.values.strides()[0]).write(
                        kernel,
                        [weights[each] + block * _BLOCK for each in columns],
                        [values + n * lanes for n in range(vectors)],
                        [task.sums + each * (task.channels + 2) + channel for each in columns],
                        accumulate=True,
                    )


def _sums_of_lanes(vectors: Sequence[Expr]) -> Expr:
    """Returns a vector whose lane n is the sum of the lanes of vector n."""
    if len(vectors) == 1:
        return vectors[0]
    half, lanes = len(vectors) // 2, vectors[0].lanes
    first, second = _sums_of_lanes(vectors[:half]), _sums_of_lanes(vectors[half:])
    even, odd = (first.shuffle(range(start, 2 * lanes, 2), second) for start in (0, 1))
    return even + odd
