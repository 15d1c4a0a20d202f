"""Convolution and pooling agree with eager PyTorch, at sizes that fill no tile."""

import pytest
import torch
from scratch_modules import (
    IMAGE_DIMS,
    IMAGES,
    build_variant,
    cpu_only,
    layer_disagreements,
    on_each_vector_width,
)


def test_convolutions(tmp_path):
    definitions = """
        nn.Conv2d(6, 20, 3, padding=1)
        nn.Conv2d(6, 5, (1, 4), stride=(2, 3), bias=False)
        nn.Conv2d(6, 9, 3, padding=(2, 0), dilation=2, groups=3)
        nn.Conv2d(6, 6, 3, stride=2, padding=1, groups=6)
        nn.Conv2d(6, 12, 2, padding="same", groups=6)
        nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect")
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2)
        nn.ConvTranspose2d(6, 5, (2, 7), stride=(2, 3), padding=(0, 4), output_padding=(1, 0))
        nn.ConvTranspose2d(6, 3, 1, stride=2, output_padding=1)
        nn.Sequential(nn.Conv2d(6, 5, 1), nn.SiLU(), nn.Conv2d(5, 4, (3, 2), 2, (1, 3)))
        nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 7, 5, stride=2))
        nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv3d(2, 3, 2, padding=1))
    """
    assert not layer_disagreements(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS)


@on_each_vector_width
def test_depthwise_convolutions_and_pooling_of_channels_last_images(tmp_path, cpu):
    definitions = """
        nn.Sequential(nn.Conv2d(267, 267, 3, 1, 1, groups=267), nn.SiLU(), nn.Conv2d(267, 24, 1))
        nn.Conv2d(267, 267, 7, padding=3, groups=267)
        nn.Conv2d(267, 267, (2, 5), (3, 2), (0, 6), (2, 3), groups=267)
        nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), nn.AvgPool2d((1, 2), 1, (0, 1)))
    """
    inputs = {"x": "torch.randn(2, 267, 5, width).to(memory_format=torch.channels_last)"}
    dims = {"width": (2, 9, 20)}
    assert not layer_disagreements(tmp_path, definitions, inputs, dims=dims, cpu=cpu)


@cpu_only
@pytest.mark.parametrize(
    ("tile", "cpu"), [(0, "x86-64-v3"), (2, "x86-64-v3"), *((4, f"x86-64-v{n}") for n in (2, 3, 4))]
)
def test_winograd(tmp_path, tile, cpu):
    definitions = """
        nn.Sequential(nn.Conv2d(35, 33, 3, padding=1), nn.BatchNorm2d(33), nn.ReLU())
        nn.Sequential(nn.Conv2d(35, 134, 3, padding=(0, 2)), nn.Conv2d(134, 48, 3, 1, 1, groups=2))
    """
    inputs = {"x": "torch.randn(batch, 35, height, 23).to(memory_format=torch.channels_last)"}
    dims, request = {"batch": (1, 2, 3), "height": (4, 21, 30)}, {"options": {"winograd": tile}}
    fields = {"dims": dims, "request": request, "cpu": cpu}
    assert not layer_disagreements(tmp_path, definitions, inputs, **fields)
    # Only Winograd's kernel takes the size of its outputs.
    assert ("fabs" in (tmp_path / "debug/module.py").read_text()) == bool(tile)


@cpu_only
@pytest.mark.parametrize("special", [torch.nan, torch.inf, -1e30, 1e7])
def test_winograd_keeps_a_special_value_from_the_outputs_around_it(tmp_path, special):
    source = """
        def Model(): return nn.Conv2d(32, 16, 3, padding=1)
        def get_inputs(): return torch.randn(1, 32, 15, 15)
    """
    built, x = build_variant(tmp_path, source), torch.randn(1, 32, 15, 15)
    x[0, 1, 9, 4] = special
    wanted = built.model.module(x)
    torch.testing.assert_close(built.artifact(x), wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_pooling(tmp_path):
    definitions = """
        nn.MaxPool2d(3, 2, 1)
        nn.MaxPool2d(2, dilation=2)
        nn.AvgPool2d(3, 2, 1, count_include_pad=False)
        nn.AdaptiveAvgPool2d(1)
        nn.AdaptiveAvgPool2d((2, 3))
        nn.AdaptiveMaxPool2d((2, 3), return_indices=True)
        nn.Sequential(nn.Conv2d(6, 9, 1), nn.AdaptiveMaxPool2d(1))
        nn.Sequential(nn.Unflatten(1, (2, 3)), nn.AdaptiveAvgPool3d(2))
        nn.Upsample(scale_factor=2, mode="bilinear")
    """
    assert not layer_disagreements(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS)
