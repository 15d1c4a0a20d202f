"""The smallest useful model. Like any model file, it imports nothing of rules_torch_export."""

import torch
from torch import nn


def make_model(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, width), nn.ReLU())


def get_inputs(batch: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 4),)
