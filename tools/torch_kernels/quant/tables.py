"""Reads an embedding table from its quantized form, which a tied head multiplies by too."""

import torch

from torch_kernels import packing
from torch_kernels.ir import Expr, Index, Kernel, Method, Value
from torch_kernels.ir.sizes import quotient
from torch_kernels.quant.activations import WORD
from torch_kernels.quant.groups import GROUP_SIZE, block_words, grouped_words
from torch_kernels.quant.policy import INT8_IN_GROUPS

_COST = 12


def quantized_table(method: Method, table: Value) -> Value:
    """Returns the table's values, decoded as they are read."""
    # The plan merges equal steps, and these are the ones that a linear layer takes.
    matrix = method.precompute(torch.ops.aten.permute.default, table, [1, 0])
    method.embedding_tables.add(matrix.step)
    words = method.precompute(grouped_words, matrix, INT8_IN_GROUPS.bits)
    panels = method.precompute(packing.panels, words, 0, packing.PANEL_WIDTH)

    def element(kernel: Kernel, index: Index) -> Expr:
        panel, column = kernel.unravel(index[0], [panels.shape[0], packing.PANEL_WIDTH])
        block, term = kernel.unravel(index[1], [table.shape[1], 2 * GROUP_SIZE])
        start, word = block * block_words(INT8_IN_GROUPS.bits), quotient(term, WORD)
        scales, values = (
            panels.load(kernel, [panel, x, column]) for x in (start, start + 1 + word)
        )
        half = kernel.number(16 - 16 * quotient(term, GROUP_SIZE), torch.int32)
        byte = kernel.number(24 - 8 * (term - word * WORD), torch.int32)
        scale = ((scales << half) & -0x10000).bitcast(torch.float32)
        return ((values << byte) >> 24).to(torch.float32) * scale

    return method.compute(table.shape, table.dtype, element, _COST)
