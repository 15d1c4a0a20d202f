"""A model for the tests of peak memory, which fails in eager mode at batch size 5."""

import torch
from torch import nn


class Wide(nn.Module):
    """Allocates almost nothing but its output."""

    def forward(self, x):
        if not torch.compiler.is_exporting() and len(x) == 5:
            raise MemoryError("not five")
        return x + torch.ones(4096)


def get_inputs(batch):
    return torch.randn(batch, 1)
