"""Tests AOTInductor's refusals, and our patches to Inductor's optimizations.

They are in one file so that they share the precompiled headers, which take 20 seconds to build.
tests/conformance covers the mistakes that any back end might make.
"""

import os

import pytest
import torch
from scratch_artifacts import Built, compiler
from scratch_models import (
    captured,
    compile_request,
    with_expressions,
    with_forward,
    with_large_weight,
)

from torch_artifacts import InputError
from torch_exporter.backends.aoti import compiling, cpp_build
from torch_exporter.errors import ExportError


def build(folder, source, settings=None, **fields):
    request = {"cpu": "x86-64-v3", "compiler": compiler(), "settings": settings or {}}
    return Built(folder, source, "aoti", ["m.pt2"], request=request, **fields)


def build_expressions(folder, expressions, inputs, members="pass", **settings):
    return build(folder, with_expressions(expressions, inputs, members), settings, seed=0)


@pytest.mark.parametrize("key", ["cpp.no_such_option", "cpp.march", "max_autotune"])
def test_options_that_would_not_apply_are_refused(tmp_path, key):
    model = captured(tmp_path, with_forward("return x + 1"))
    with pytest.raises(ExportError, match=f"`options`: '{key}'"):
        compiling.compile(compile_request(tmp_path, model, cpu="x86-64-v3", options={key: 1}))


def test_methods_whose_libraries_are_the_same_stay_apart(tmp_path):
    source = """
        class Model(nn.Module):
            def upper(self, x): return torch.linalg.solve_triangular(x, x + 1, upper=True)
            def lower(self, x): return torch.linalg.solve_triangular(x, x + 1, upper=False)
        def get_inputs(): return torch.rand(4, 4) + 2 * torch.eye(4)
    """
    built = build(tmp_path, source, methods=["upper", "lower"])
    assert not built.failures() and not built.failures_from_cc("aoti")


@pytest.mark.parametrize(("precision", "freeze"), [("bfloat16", False), ("float16", True)])
def test_half_precision_halves_the_weights_and_keeps_the_signature(tmp_path, precision, freeze):
    source = """
        def Model():
            return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(128, 512))
        def get_inputs(batch): return torch.randn(batch, 3, 6, 6)
    """
    settings = {"precision": precision, "freeze": freeze}
    built = build(tmp_path, source, settings, dims={"batch": (1, 2, 4)}, seed=0)
    assert not built.failures() and not built.failures_from_cc("aoti")
    assert built.manifest.precision == precision
    assert built.manifest.details["weights"]["size"] < 128 * 512 * 2.2


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_keeps_masks_and_rotary_angles(tmp_path, precision):
    source = """
        attend, least = nn.functional.scaled_dot_product_attention, torch.finfo(torch.float32).min
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("mask", torch.full((4, 4), least).triu(0))
                self.register_buffer("rates", 0.73 ** torch.arange(8.0))
            def forward(self, x, positions):
                return (
                    attend(x, x, x, self.mask),
                    attend(x, x, x, (x[..., :4] < 1) * -1e9),
                    torch.baddbmm(self.mask, x[0], x[0].mT).softmax(-1),
                    (positions[:, None] @ self.rates[None]).cos(),
                    torch.einsum("i,j->ij", positions, self.rates).cos(),
                    torch.einsum("bi,ij->bj", positions[:, None], self.rates[None]).cos(),
                    torch.einsum("...i, ij", positions[None, :, None], self.rates[None]).cos(),
                    torch.einsum("...ij,...kj", x, x),
                )
        def get_inputs(): return torch.randn(1, 2, 4, 8), torch.arange(5001.0, 5009)
    """
    assert not build(tmp_path, source, {"precision": precision}, seed=0).failures()


@pytest.mark.parametrize(
    "body", ["x @ self.w", "x @ self.w.t()", "x @ self.w.chunk(2, 1)[0]", "x @ self.w + self.w"]
)
def test_a_weight_that_float16_cannot_hold_is_refused(tmp_path, monkeypatch, body):
    # Linking refuses the weight before it reads any library.
    monkeypatch.setattr(cpp_build, "build_library", lambda *_: None)
    with pytest.raises(ExportError, match=r"is too large for torch\.float16"):
        build(tmp_path, with_large_weight(body), {"precision": "float16"})


def test_a_precision_that_would_only_loosen_the_tests_is_refused(tmp_path):
    with pytest.raises(ExportError, match="`precision` would change nothing"):
        build(tmp_path, with_forward("return x.sin()"), {"precision": "bfloat16"})


def test_one_pixel_or_one_channel_propagates_the_traced_layout(tmp_path):
    source = """
        class Bottleneck(nn.Module):
            def __init__(self, channels, kernel):
                super().__init__()
                self.down = nn.Conv2d(3, channels, kernel)
                self.up = nn.ConvTranspose2d(channels, 4, 4)
            def forward(self, x):
                y = self.up(self.down(x).relu())
                return y.flatten(1), y.as_strided([5], [3]) + 0
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.one_pixel, self.one_channel = Bottleneck(8, 8), Bottleneck(1, 3)
                self.channels_last = Bottleneck(2, 3)
            def forward(self, x, y, z):
                return self.one_pixel(x), self.one_channel(y), self.channels_last(z)
        def get_inputs():
            x, y, z = (torch.randn(2, 3, 8, 8) for _ in range(3))
            return x, y, z.to(memory_format=torch.channels_last)
    """
    assert not build(tmp_path, source, seed=0).failures()


def test_plain_attention_is_still_fused(tmp_path):
    inputs = dict.fromkeys("qkv", "torch.randn(2, 3, 5, 16)")
    built = build_expressions(tmp_path, "(q @ k.mT / 4).softmax(-1) @ v", inputs)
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
    built = build_expressions(
        tmp_path, expressions, {"x": "torch.randn(1, 4, 4, 4)"}, members, freeze=True
    )
    assert not built.failures()


@pytest.mark.skipif(
    "ONEDNN_MAX_CPU_ISA" in os.environ or not torch.cpu._is_avx512_bf16_supported(),
    reason="oneDNN crashes only with AVX-512 BF16",
)
def test_bfloat16_convolutions_of_an_image_one_pixel_wide(tmp_path):
    members = "self.a, self.b = nn.Conv2d(8, 8, (2, 1), 2, 1, 2), nn.Conv2d(8, 8, 2, 2, 3, 2)"
    inputs = {"x": "torch.randn(2, 8, 5, 1)"}
    built = build_expressions(
        tmp_path, "self.a(x), self.b(x)", inputs, members, precision="bfloat16"
    )
    assert not built.failures_from_cc("aoti")


def test_an_index_that_is_a_scalar_is_checked(tmp_path):
    inputs = {"x": "torch.randn(5, 4)", "i": "torch.tensor(1)"}
    artifact, x = build_expressions(tmp_path, "x[i] * 2", inputs).artifact, torch.randn(5, 4)
    assert artifact(x, torch.tensor(-5))["x[i] * 2"].equal(x[0] * 2)
    for index in (5, -6):
        with pytest.raises(InputError, match="out of range"):
            artifact(x, torch.tensor(index))
