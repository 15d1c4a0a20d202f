"""timm/resnet18.a1_in1k, by Ross Wightman and the timm authors, under Apache-2.0."""

from collections.abc import Iterator

import timm
import torch


def make_model() -> torch.nn.Module:
    # Bazel fetches the checkpoint, and `weights` names it.
    return timm.create_model("resnet18.a1_in1k", pretrained=False)


def get_inputs(batch: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 3, 224, 224),)


def get_calibration() -> Iterator[tuple[torch.Tensor]]:
    """Yields noise to calibrate quantization with. A real service would yield real images."""
    for _ in range(16):
        yield get_inputs(batch=2)
