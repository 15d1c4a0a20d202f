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


class Ranker(nn.Module):
    """Its scores differ by less than int8's scale, though their cosine with eager's is 1."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(4, 8, bias=False)
        self.head.weight.data = torch.tensor([1.0, 0, 0, 0]) + torch.rand(8, 4) / 1000
        self.head.weight.data[:, 0] = 1

    def forward(self, x):
        scores = self.head(x / x[:, :1])
        return scores * 2


def get_inputs(batch):
    return torch.rand(batch, 4) + 0.5
