"""Models that each stress one cost of a runtime."""

import torch
from torch import nn

WIDTH = 256


class Cache(nn.Module):
    """Writes one row of its state in each call, and reads it back."""

    rows: torch.Tensor

    def __init__(self, megabytes: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.zeros(megabytes * 2**20 // (4 * WIDTH), WIDTH))

    def forward(self, position: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        self.rows.index_copy_(0, position, row)
        return self.rows[position]

    def get_inputs(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.randint(9, (1,)), torch.randn(1, WIDTH)


class Wide(nn.Sequential):
    """A small network that may be given very many rows."""

    def __init__(self) -> None:
        super().__init__(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))

    def get_inputs(self, rows: int) -> torch.Tensor:
        return torch.randn(rows, 16)
