"""A small network that may be given very many rows."""

import torch
from torch import nn


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 6))

    def get_inputs(self, rows):
        return torch.randn(rows, 4)
