"""Models of one or two operators. Each has its own `get_inputs`, as ExecuTorch's test models do."""

import torch
from torch import Tensor, nn


class Add(nn.Module):
    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def get_inputs(self) -> tuple[Tensor, Tensor]:
        return torch.ones(2, 2), torch.ones(2, 2)


class AddToItself(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x + x

    def get_inputs(self) -> tuple[Tensor]:
        return (torch.ones(2, 2),)


class Upsample(nn.Module):
    """Keeps the channels_last layout of its input."""

    def forward(self, image: Tensor) -> Tensor:
        larger: Tensor = nn.functional.interpolate(image, scale_factor=2, mode="nearest")
        return larger

    def get_inputs(self) -> tuple[Tensor]:
        return (torch.ones(1, 2, 3, 4).to(memory_format=torch.channels_last),)


class UpsampleToContiguous(Upsample):
    def forward(self, image: Tensor) -> Tensor:
        return super().forward(image).contiguous()


class TwoMethods(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(64, 64)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.project(x))

    def residual(self, x: Tensor) -> Tensor:
        return torch.add(self.project(x), x)

    def get_inputs(self) -> tuple[Tensor]:
        return (torch.ones(2, 64),)

    @staticmethod
    def get_methods_to_export() -> tuple[str, ...]:
        return "forward", "residual"


class ConstantBesideResult(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.constant = torch.tensor([1.0, 2.0, 3.0])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x * 2, self.constant

    def get_inputs(self) -> tuple[Tensor]:
        return (torch.ones(3),)


class RunningTotal(nn.Module):
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("total", torch.tensor([7.0]))

    def forward(self, x: Tensor) -> Tensor:
        return self.total.add_(x).clone()

    def get_inputs(self) -> tuple[Tensor]:
        return (torch.ones(1),)


class VectorLinear(nn.Linear):
    def __init__(self) -> None:
        super().__init__(3, 5)

    def get_inputs(self) -> tuple[Tensor]:
        return (torch.ones(3),)
