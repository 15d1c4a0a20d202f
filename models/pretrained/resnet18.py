"""timm/resnet18.a1_in1k, by Ross Wightman and the timm authors, under Apache-2.0."""

import timm
import torch


def make_model() -> torch.nn.Module:
    # Bazel fetches the checkpoint, and `weights` names it.
    return timm.create_model("resnet18.a1_in1k", pretrained=False)


def get_inputs(batch: int) -> tuple[torch.Tensor]:
    return (torch.randn(batch, 3, 224, 224),)
