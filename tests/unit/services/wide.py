"""A small layer that may be given very many rows."""

import torch
from torch import nn


class Wide(nn.Linear):
    def __init__(self):
        super().__init__(4, 6)

    def get_inputs(self, rows):
        return torch.randn(rows, 4)
