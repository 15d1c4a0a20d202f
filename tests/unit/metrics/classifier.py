"""A classifier whose logits int8 keeps similar, while it changes which one is the largest."""

import torch
from torch import nn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(64, 64), nn.ReLU())
        self.head = nn.Linear(64, 10)
        # This outlier leaves the head's other weights only a few quantization steps.
        self.head.weight.data[:, 0] = 4
        self.body[0].weight.data[0], self.body[0].bias.data[0] = 0, 0
        self.head.bias.data.fill_(3)

    def forward(self, x):
        return self.head(self.body(x))


def get_inputs(batch):
    return torch.randn(batch, 64)


def top1_agreement(model, reference):
    x = torch.randn(1000, 64)
    return (model(x).argmax(1) == reference(x).argmax(1)).float().mean()
