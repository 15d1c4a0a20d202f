"""The back ends, inputs and checks that the tests in this folder share."""

import pytest
import torch

BACKENDS = ["aoti", "executorch", "package", "tvm"]
WITH_CC = [name for name in BACKENDS if name != "package"]
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def manifest_of(backend):
    return f"tests/unit/hazards/{backend}.manifest.json"


def forward_inputs(batch=3):
    image = torch.randn(1, 2, 2, 3).contiguous(memory_format=torch.channels_last)
    return [torch.randn(batch, 4), torch.randn(batch, 4), image]


def check_forward(artifact, x, y, image):
    difference, doubled = artifact(x, y, image)
    torch.testing.assert_close(difference, x.detach() / 2 - y)
    assert doubled.equal(image * 2) and doubled.is_contiguous(memory_format=torch.channels_last)
