from pathlib import Path

import torch
from tools.generated import OFFSET

GAIN = float(Path(__file__).with_name("gain.txt").read_text())


class Maßstab(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).relu() * GAIN + OFFSET


def get_inputs(batch):
    return torch.randn(batch, 2)
