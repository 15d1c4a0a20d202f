"""A model with every kind of input and output that a signature can describe."""

import collections
import dataclasses

import torch
from torch import nn

Bounds = collections.namedtuple("Bounds", ["low", "high"])


@dataclasses.dataclass
class Result:
    scores: torch.Tensor
    bounds: Bounds
    extras: dict
    nothing: None = None


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        # Small enough for Inductor to write into the code, were it allowed to.
        self.gain = nn.Parameter(torch.randn(()))
        self.slope = nn.PReLU()
        self.register_buffer("steps", torch.tensor([3]))
        self.skewed = nn.Parameter(torch.randn(4, 3).T)
        self.unused = nn.Parameter(torch.randn(5))

    def forward(self, features, pairs, *, negate=False):
        dense, ids = features["dense"], features["größe ids"]
        hidden = (dense + self.table(ids).mean(1)) * self.gain
        hidden = torch.cond(dense.sum() > 0, lambda h: h * self.gain, lambda h: h.cos(), (hidden,))
        scores = (hidden + pairs[0].reshape(-1, 2, 4).sum(1)) @ self.skewed.T
        extras = {
            "input": dense,
            "weight": self.gain,
            "twice": [scores, scores.T],
            "positive": dense[dense > 0],
            "rows": dense.shape[0],
            "literal": torch.tensor([1.5, 2.5]),
            "empty": pairs[1] + 1,
            "mask": ids > 4,
            "bytes": ids.to(torch.uint8),
            "double": dense.double() / 3,
            "one element": self.slope(dense) * self.gain.exp() + (self.steps + 1),
            "version": 3,
        }
        return Result(-scores if negate else scores, Bounds(dense.min(), dense.max()), extras)


def get_inputs(batch, length):
    return {
        "features": {
            "dense": torch.randn(batch, 4),
            "größe ids": torch.randint(10, (batch, length + 1)),
        },
        "pairs": [torch.randn(2 * batch, 4), torch.zeros(0, 2)],
        "negate": True,
    }
