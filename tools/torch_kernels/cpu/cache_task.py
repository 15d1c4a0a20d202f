"""What one task of attention over a KV cache works on: a tile of columns, and a share of keys."""

import torch

from torch_kernels.cpu.kernel import CpuKernel
from torch_kernels.cpu.microkernel import CACHE_LINE, Pointer
from torch_kernels.ir import Index, Size, Value, Variable
from torch_kernels.ir.target import Attention


class Task:
    def __init__(
        self,
        kernel: CpuKernel,
        attention: Attention,
        queries: Value,
        ranges: Value,
        partial: Value,
        index: Index,
    ) -> None:
        """`partial` is (split, item, head, tile, channel, column), and `index` its first four."""
        self.kernel, self.attention, self.queries = kernel, attention, queries
        split, self._item, self._head, self._tile = index
        _, heads, self._rows, self.channels = attention.out.shape
        self._group, self._width = heads // attention.keys.shape[1], partial.shape[-1]
        self.sums = Pointer.to(partial, index)
        self.columns_left = self._rows * self._group - self._tile * self._width
        # Both are (key, channel).
        self.keys, self.values = self._of_head(attention.keys), self._of_head(attention.values)
        self.first_key, self.key_count = self._share_of_keys(ranges, split, partial.shape[0])

    def query(self, column: Size) -> Index:
        """Returns the (item, head, row) of a column of the tile, or of a vector of columns."""
        flat = self._tile * self._width + column
        row, head = self.kernel.unravel(flat, [self._rows, self._group])
        return [self._item, self._head * self._group + head, row]

    def prefetch(self, cache: Value, key: Size) -> None:
        start = Pointer.to(cache, [key])
        if cache.strides()[-1] == 1:
            for channel in range(0, cache.shape[-1], CACHE_LINE // cache.dtype.itemsize):
                self.kernel.prefetch(start.buffer, start.offset + channel)

    def _of_head(self, cache: Value) -> Value:
        item, origin = 0 if cache.shape[0] == 1 else self._item, cache.origin
        if origin.items:
            item = self.kernel.as_index(origin.items.load(self.kernel, [item]))
        return origin.stored.select(0, item).select(0, self._head)

    def _share_of_keys(self, ranges: Value, split: Size, splits: int) -> tuple[Size, Size]:
        kernel = self.kernel
        low, high = (Variable(kernel, torch.int64, 1, x) for x in (2**62, 0))
        with kernel.loop(kernel.at_most(self.columns_left, self._width)) as column:
            query = self.query(column)
            low.set(low.get().minimum(ranges.load(kernel, [*query, 0]).to(torch.int64)))
            high.set(high.get().maximum(ranges.load(kernel, [*query, 1]).to(torch.int64)))
        share = (high.get() - low.get() + (splits - 1)) / splits
        start = low.get() + share * kernel.number(split)
        return kernel.as_index(start), kernel.as_index((high.get() - start).clamp(0, share))
