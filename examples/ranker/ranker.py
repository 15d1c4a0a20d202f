"""Scores flats (apartments) for a search, from their rent, size and distance."""

import torch
from torch import nn


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.score = nn.Linear(3, 1)

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        scores = self.score(features)[:, 0].sigmoid()
        return {"scores": scores, "best": scores.argmax()}


def get_inputs(flats: int) -> torch.Tensor:
    return torch.rand(flats, 3) * torch.tensor([2000, 120, 20])
