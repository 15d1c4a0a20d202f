"""A model whose names would break, or change the meaning of, code that quoted them badly."""

import collections

import torch

KEYS = ['"); } */ \\', "line\nbreak", "class", "a.b", "a_b", "größe", "errno", "1st??/", "{0}%s"]
Pair = collections.namedtuple("Pair", ["low", "high"])


class OddNames(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor(0))

    def forward(self, x, **extra):
        return {key: x[key] + number + extra["not a name"] for number, key in enumerate(KEYS)}

    def reset(self, delete, skipped=None, scale=None):
        self.total += 1
        return Pair(delete.half(), self.total * scale)

    def forward_inputs(self):
        return {"x": {key: torch.randn(1) for key in KEYS}, "not a name": torch.randn(1)}

    def reset_inputs(self):
        return {"delete": torch.randn(2), "scale": torch.tensor(2)}
