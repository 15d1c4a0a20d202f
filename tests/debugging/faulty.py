"""Models that a real compiler gets wrong."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        return self.activate(self.mix(x).sin())

    def activate(self, x):
        return x.relu()


class Accumulator(nn.Module):
    """Only its state depends on the block, so the fault shows one call later."""

    def __init__(self):
        super().__init__()
        self.block = Block()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        before = self.total + 1
        self.total += self.block(x).sum(0)
        return before


class Logarithms(nn.Module):
    """XNNPACK's pooling turns NaN into a number."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 3)

    def forward(self, x):
        largest, _ = x.T.max(dim=0, keepdim=True)
        logarithms = (x * largest.T).log()
        pooled = nn.functional.max_pool2d(logarithms.view(-1, 1, 2, 2), (1, 2))
        return self.head(pooled.flatten(1)).cos()


def get_inputs(batch):
    return torch.rand(batch, 4) + 0.5


def get_cases():
    yield "negative", [("forward", torch.tensor([[1.0, -2.0, 3.0, 4.0]] * 3))]
