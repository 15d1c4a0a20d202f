"""Finds from the mask which keys each query can see, so that attention reads no others."""

import torch

from torch_kernels.ir import Expr, Index, Kernel, Method, Value, Variable
from torch_kernels.ir.target import Attention

# A score plus such a mask gets a weight of exactly 0. transformers masks with the lowest float.
_HIDDEN = torch.finfo(torch.float32).min / 2


def key_ranges(method: Method, attention: Attention) -> Value:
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
    key = key_ranges, mask.buffer, mask.shape, mask.address([0] * 4), *mask.strides()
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
