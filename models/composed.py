"""Modules that wrap compiled artifacts. A factory gets each artifact as a submodule."""

import torch
from models import recommender, softmax
from torch import nn


class Doubled(nn.Module):
    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.linear(x)
        return 2 * y

    def get_inputs(self, batch: int) -> torch.Tensor:
        return torch.randn(batch, 4)


class Ensemble(nn.Module):
    """Calls the artifact only if `wanted` is true, which is control flow that depends on data."""

    def __init__(self, weighted_sum: nn.Module) -> None:
        super().__init__()
        self.weighted_sum = weighted_sum

    def forward(self, x: torch.Tensor, y: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        if bool(wanted):
            result: torch.Tensor = self.weighted_sum(x, y)
            return result
        return torch.full_like(x[:, :, :1], 0.5)

    def get_inputs(self) -> tuple[torch.Tensor, ...]:
        return *softmax.get_inputs(), torch.tensor(True)

    def get_cases(self) -> list[tuple[str, list[tuple[str, tuple[torch.Tensor, ...]]]]]:
        return [("constant", [("forward", (*softmax.get_inputs(), torch.tensor(False)))])]


def make_recommender(tower: recommender.Tower) -> nn.Module:
    model = recommender.Recommender()
    model.tower = tower
    return model


def recommender_inputs(batch: int, sequence: int) -> tuple[dict[str, torch.Tensor]]:
    return recommender.get_inputs(batch, sequence)
