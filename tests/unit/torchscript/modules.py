"""Modules around artifacts, with state and with nested arguments."""

from typing import NamedTuple

import torch
from torch import nn


class Step(NamedTuple):
    token: torch.Tensor
    calls: torch.Tensor


class Greedy(nn.Module):
    """Has state of its own, and two instances of one model with state."""

    def __init__(self, first, second):
        super().__init__()
        self.decoders = nn.ModuleDict({"first": first, "second": second})
        self.register_buffer("calls", torch.tensor(7))

    def start(self, tokens):
        return self.decoders["first"].prefill(tokens)[-1] + self.decoders["second"].prefill(tokens)

    def forward(self, token, steps: int = 2):
        self.calls = self.calls + 1
        for _ in range(steps):
            token = self.decoders["first"].decode(token).argmax()
        return Step(self.decoders["second"].decode(token).argmax(), self.calls)

    def start_inputs(self, prompt):
        return torch.randint(50, (prompt,))

    def forward_inputs(self):
        return torch.randint(50, ()), 3


class Nested(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.head = nn.Linear(6, 2)

    def forward(
        self,
        rows: dict[str, list[torch.Tensor]],
        pair: tuple[torch.Tensor, float],
        extra: torch.Tensor | None = None,
    ):
        assert extra is not None
        hidden = self.inner(torch.cat(rows['"ü"\n']) * pair[1] + pair[0] + extra)
        return (
            {"a": [self.head(hidden), self.head.bias]},
            None,
            "text",
            hidden.shape[0],
            float(hidden.sum()),
        )

    def get_inputs(self, batch):
        rows = {'"ü"\n': [torch.randn(batch, 4), torch.randn(1, 4)]}
        return {"extra": torch.randn(4), "rows": rows, "pair": (torch.randn(4), 0.5)}
