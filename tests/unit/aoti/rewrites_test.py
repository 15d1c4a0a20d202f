"""Rewrites that only AOTInductor makes. tests/conformance has those that any back end might."""

import os

import pytest
import torch
from scratch_artifacts import Built, compiler
from scratch_models import with_expressions

from torch_artifacts import InputError


def build(folder, expressions, inputs, members="pass", **settings):
    request = {"cpu": "x86-64-v3", "compiler": compiler(), "settings": settings}
    source = with_expressions(expressions, inputs, members)
    return Built(folder, source, "aoti", ["m.pt2"], request=request, seed=0)


def test_plain_attention_is_still_fused(tmp_path):
    inputs = dict.fromkeys("qkv", "torch.randn(2, 3, 5, 16)")
    built = build(tmp_path, "(q @ k.mT / 4).softmax(-1) @ v", inputs)
    assert "flash_attention" in (tmp_path / "debug/forward.wrapper.cpp").read_text()
    assert not built.failures()
    q, k, v = torch.rand(3, 2, 3, 5, 16) + 1
    q[0, 0, 0, 0], k[0, 1, :, 0], k[0, 2, 1, 0] = (-torch.inf,) * 3
    torch.testing.assert_close(built.artifact(q, k, v), built.model.module(q, k, v), equal_nan=True)


def test_freezing_folds_and_fuses_only_what_it_may(tmp_path):
    expressions = """
        self.norm(self.up(x))
        self.norm(self.a(x))
        self.b(x) * 2.0 + self.c(x) * 3.0
        self.d(x) * self.row
        torch.add(self.e(x), self.row.view(4, 1, 1), alpha=2)
        self.f(x) + self.position
        (lambda y: self.g(y.transpose(2, 3)) + y)(x.sin())
        self.h(x.log()).relu()
    """
    members = (
        "[self.add_module(name, nn.Conv2d(4, 4, 3, padding=1)) for name in 'abcdefgh'];"
        " self.up, self.norm = nn.ConvTranspose2d(4, 4, 3), nn.BatchNorm2d(4);"
        " self.norm.running_var.uniform_(0.1, 4); self.row = nn.Parameter(torch.randn(1, 4));"
        " self.position = nn.Parameter(torch.randn(1, 4, 4, 4).movedim(-1, 1))"
    )
    built = build(tmp_path, expressions, {"x": "torch.randn(1, 4, 4, 4)"}, members, freeze=True)
    assert not built.failures()


@pytest.mark.skipif(
    "ONEDNN_MAX_CPU_ISA" in os.environ or not torch.cpu._is_avx512_bf16_supported(),
    reason="oneDNN crashes only with AVX-512 BF16",
)
def test_bfloat16_convolutions_of_an_image_one_pixel_wide(tmp_path):
    members = "self.a, self.b = nn.Conv2d(8, 8, (2, 1), 2, 1, 2), nn.Conv2d(8, 8, 2, 2, 3, 2)"
    inputs = {"x": "torch.randn(2, 8, 5, 1)"}
    built = build(tmp_path, "self.a(x), self.b(x)", inputs, members, precision="bfloat16")
    assert not built.failures_from_cc("aoti")


def test_an_index_that_is_a_single_number_is_checked(tmp_path):
    inputs = {"x": "torch.randn(5, 4)", "i": "torch.tensor(1)"}
    artifact, x = build(tmp_path, "x[i] * 2", inputs).artifact, torch.randn(5, 4)
    assert artifact(x, torch.tensor(-5))["x[i] * 2"].equal(x[0] * 2)
    for index in (5, -6):
        with pytest.raises(InputError, match="out of range"):
            artifact(x, torch.tensor(index))
