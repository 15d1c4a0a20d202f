"""Small models with what makes serving hard."""

import torch
from torch import nn


class Lookup(nn.Module):
    """It can be batched, has outputs of several dtypes, and fails on a bad index."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)

    def forward(self, ids, scale):
        vectors = self.table(ids).sum(1) * scale[:, None]
        return {
            "vectors": vectors,
            "is_large": vectors[:, 0] > 0,
            "half": vectors.half(),
            'größe "b"': vectors.bfloat16(),
        }


def lookup_inputs(batch, length):
    return torch.randint(10, (batch, length)), torch.randn(batch)


class Methods(nn.Module):
    """Its methods take an `x` of different types, an optional tensor, and nothing."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2**22))

    def forward(self, x, extra=None):
        self.total[:] += x.float().sum() + (0 if extra is None else extra.sum())
        return self.total[0].clone()

    def twice(self, x):
        return x * 2

    def read(self):
        return self.total[:2].clone()


def forward_inputs():
    return {"x": torch.randn(3).bfloat16(), "extra": torch.randn(2)}


def twice_inputs():
    return torch.randint(9, (2, 2))


def read_inputs():
    return ()


def cases():
    yield "without extra", [("forward", {"x": torch.ones(3).bfloat16()}), ("read", ())]
