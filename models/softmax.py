"""A float16 model that sums each group of four values, weighted by a softmax."""

import torch


class WeightedSum(torch.nn.Module):
    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.matmul(x, torch.softmax(y, dim=1))


def get_inputs() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(1280, 2464, 4).half(), torch.randn(1280, 4, 1).half()
