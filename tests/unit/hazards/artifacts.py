"""What the tests in this folder share."""

import pytest
import torch

BACK_ENDS = ["aoti", "executorch", "package", "tvm"]
WITH_CC = [name for name in BACK_ENDS if name != "package"]
each_back_end = pytest.mark.parametrize("back_end", BACK_ENDS)


def manifest_of(back_end):
    return f"tests/unit/hazards/{back_end}.manifest.json"


def forward_inputs(batch=3):
    image = torch.randn(1, 2, 2, 3).contiguous(memory_format=torch.channels_last)
    return [torch.randn(batch, 4), torch.randn(batch, 4), image]


def check_forward(artifact, x, y, image):
    difference, doubled = artifact(x, y, image)
    torch.testing.assert_close(difference, x.detach() / 2 - y)
    assert doubled.equal(image * 2) and doubled.is_contiguous(memory_format=torch.channels_last)
