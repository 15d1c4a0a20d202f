"""A model whose names must not appear in a flattened archive or a repro."""

import dataclasses

import torch
from tests.unit.package.secret_layers import HiddenGate


@dataclasses.dataclass
class HiddenQuery:
    hidden_field: torch.Tensor

    def hidden_doubled(self):
        return self.hidden_field * 2


class HiddenRanker(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_gate = HiddenGate()

    def forward(self, hidden_query):
        hidden, calls = self.hidden_gate(hidden_query.hidden_doubled())
        positive = hidden[hidden > -100]
        torch._check(positive.shape[0] > 0, lambda: "hidden message")
        return {"hidden_scores": hidden, "hidden_top": positive.max(), "hidden_calls": calls}


def get_inputs(hidden_rows):
    return (HiddenQuery(torch.randn(hidden_rows, 4)),)
