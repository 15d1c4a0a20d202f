"""A model whose result shows which of two builds of its code ran."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.linear, self.offset = nn.Linear(16, 16), offset

    def forward(self, x):
        return self.linear(x) + self.offset

    def get_inputs(self):
        return torch.randn(2, 16)
