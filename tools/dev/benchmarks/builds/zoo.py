"""Eight small models that every stock exporter can export."""

import torch
from torch import nn

WIDTH = 32


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key = nn.Linear(16, WIDTH), nn.Linear(16, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = self.query(x) @ self.key(x).transpose(2, 3)
        return scores.softmax(3) @ x


class Gated(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.value = nn.Linear(16, WIDTH), nn.Linear(16, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.sigmoid(self.gate(x)) * torch.tanh(self.value(x))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.inner = nn.Sequential(nn.Conv2d(3, WIDTH, 1), nn.ReLU(), nn.Conv2d(WIDTH, 3, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x + self.inner(x))


def linear() -> nn.Module:
    return nn.Sequential(nn.Linear(16, WIDTH), nn.ReLU())


def normalized() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, WIDTH), nn.GELU(), nn.Linear(WIDTH, 16))


def classifier() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(768, WIDTH), nn.SiLU(), nn.Softmax(1))


def pooled() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.BatchNorm2d(WIDTH), nn.MaxPool2d(2))


def depthwise() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 3, 3, groups=3), nn.ReLU6(), nn.AdaptiveAvgPool2d(1))


def get_inputs() -> tuple[torch.Tensor]:
    return (torch.randn(2, 3, 16, 16),)
