"""A model with more than 2 GiB of weights."""

import torch
from torch import nn

ROWS, WIDTH = 2**21 + 2**16, 256  # Past 2 GiB, where offsets of 32 bits would wrap.


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding(ROWS, WIDTH)
        self.head = nn.Linear(WIDTH, 8)

    def forward(self, ids):
        return self.head(self.rows(ids))

    def get_inputs(self):
        return torch.cat([torch.randint(ROWS, (6,)), torch.tensor([0, ROWS - 1])])
