"""One model with the features that capture often gets wrong. Every back end must handle it."""

import collections
import dataclasses

import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

Pair = collections.namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class MixedOutputs:
    halves: Pair
    others: dict
    encoded: BaseModelOutput
    nothing: None = None
    version: int = 3


class Hazards(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, eps=2**-30)
        self.norm.running_var.fill_(4)
        self.dropout = nn.Dropout(0.5)
        self.register_buffer("calls", torch.tensor(7))
        self.register_buffer("tally", torch.zeros(2**14, dtype=torch.int64))
        self.train()

    def forward(self, x, y, image):
        """In eval mode, the first result is x / 2 - y."""
        return self.dropout(self.norm(x)) - y, image * 2

    def count(self, ids, mask, half, brain, scalar, empty):
        self.calls += 1
        others = {"ids": ids + 2**40, "mask": ~mask, "scalar": scalar * 2, "empty": empty + 1}
        encoded = BaseModelOutput(last_hidden_state=self.calls.clone())
        return MixedOutputs(Pair(half + 1, brain * 2), others, encoded)

    def vote(self, first, second):
        """Returns the votes for `first`. A bad `second` is found only after those are counted."""
        self.tally[first] += 1
        return self.tally[first] + self.tally[second + self.tally[first] * 0] * 0

    def spread(self, x):
        """Does enough work to use several threads."""
        return ((x[:, None] * x).sigmoid() @ (x[:, None] + x)).mean(0)


def vote_inputs():
    return torch.randint(9, (1,)), torch.randint(9, (1,))


def spread_inputs():
    return torch.rand(512)


def forward_inputs(batch):
    x = torch.randn(batch, 4)
    return x, x, torch.randn(1, 2, 2, 3).contiguous(memory_format=torch.channels_last)


def count_inputs():
    floats = torch.randn(2).half(), torch.randn(2).bfloat16(), torch.randn(()), torch.zeros(0, 3)
    return torch.randint(100, (2,)), torch.rand(2) > 0.5, *floats
