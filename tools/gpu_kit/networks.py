"""Networks that are small enough for the kit's archive, and a TorchScript wrapper."""

import torch
from torch import nn

_VOCABULARY, _WIDTH = 1000, 128


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_convolution(inputs, outputs, 3, stride), nn.ReLU(), *_convolution(outputs, outputs, 3)
        )
        self.shortcut = nn.Sequential(
            *_convolution(inputs, outputs, 1, stride) if stride > 1 else ()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def _convolution(inputs: int, outputs: int, side: int, stride: int = 1) -> list[nn.Module]:
    norm = nn.BatchNorm2d(outputs)
    nn.init.uniform_(norm.weight, 1, 3)  # Keeps the activations from vanishing.
    return [nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), norm]


def resnet() -> nn.Module:
    stem = *_convolution(3, 32, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    blocks = _Block(32, 32, 1), _Block(32, 64, 2), _Block(64, 128, 2)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def resnet_float16() -> nn.Module:
    return resnet().half()


def images_float16(batch: int) -> torch.Tensor:
    return images(batch).half()


def images(batch: int) -> torch.Tensor:
    return torch.randn(batch, 3, 96, 96)


def transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, batch_first=True) for _ in range(2))
    return nn.Sequential(nn.Embedding(_VOCABULARY, _WIDTH), *layers, nn.Linear(_WIDTH, 8))


def transformer_float16() -> nn.Module:
    return transformer().half()


def tokens(batch: int) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (batch, 64))


class Methods(nn.Module):
    """Three methods whose kernels all get the same name from Inductor, and must not clash."""

    def twice(self, x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def thrice(self, x: torch.Tensor) -> torch.Tensor:
        return x * 3

    def twice_again(self, x: torch.Tensor) -> torch.Tensor:
        return x * 2


def rows(batch: int) -> torch.Tensor:
    return torch.randn(batch, _WIDTH)


class Wrapper(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return torch.mean(self.inner(tokens), dim=1)
