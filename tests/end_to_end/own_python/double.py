import torch


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


def get_inputs(batch):
    return torch.randn(batch, 2)
