"""Small models for the artifacts that these tests inspect."""

import torch
from torch import nn


class Counter(nn.Module):
    """Has state, no weights, and a method whose name starts like the stock loader's default."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.tensor(7))

    def forward(self):
        self.count = self.count + 1
        return self.count

    def model_peek(self):
        return self.count

    def get_inputs(self):
        return ()


class Convolutions(nn.Module):
    """Has weights that are packed, and one that must not be."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 64, 3, padding="same")
        self.shared = nn.Conv2d(64, 64, 3, stride=2, padding=1)
        self.grouped = nn.Conv2d(
            64, 128, (3, 5), padding=(2, 2), dilation=(2, 1), groups=2, bias=False
        )
        self.also_summed = nn.Conv2d(128, 64, 3, padding=1)
        self.norm = nn.BatchNorm2d(64)
        self.norm.running_mean.normal_()

    def forward(self, image):
        hidden = self.shared(self.shared(self.first(image).relu()))
        hidden = self.norm(self.also_summed(self.grouped(hidden))) + hidden
        return hidden.view(image.shape[0], -1), self.also_summed.weight.sum()

    def get_inputs(self, batch):
        return torch.randn(batch, 1, 12, 16)


class Halves(nn.Module):
    def forward(self, x, y):
        return x.sigmoid() + 1, y.contiguous(memory_format=torch.channels_last) * 2

    def get_inputs(self):
        image = torch.randn(2, 3, 4, 5).bfloat16()
        return torch.randn(33).half(), image.contiguous(memory_format=torch.channels_last)
