"""Tests ExecuTorch's refusals, quantization, and our workarounds for XNNPACK."""

import pytest
import torch
from scratch_artifacts import Built
from scratch_models import with_forward, with_layers

from torch_exporter.backends.executorch import decompositions, xnnpack
from torch_exporter.errors import ExportError

BATCH = {"batch": (1, 2, 20)}
INT8 = {"settings": {"quantize": "int8"}}
WIDE = """
    def Model(): return nn.Linear(32, 32)
    def get_inputs(batch): return torch.randn(batch, 32)
    def get_data():
        yield torch.randn(20, 32) * 100
        yield [torch.randn(2, 32) * 100]
        yield [("forward", torch.randn(3, 32) * 100)]
    def get_wrong_data(): yield torch.randn(2, 5)
    def get_no_data(): return []
"""


def build(folder, source, **fields):
    return Built(folder, source, "executorch", ["model.pte"], **fields)


def test_channels_last_through_portable_kernels_up_to_a_large_batch(tmp_path):
    source = """
        def Model(): return nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Softmax(1))
        def get_inputs(batch):
            return torch.randn(batch, 3, 6, 7).to(memory_format=torch.channels_last)
    """
    assert not build(tmp_path, source, dims=BATCH, seed=0).failures()


def test_every_operator_without_a_kernel_is_named(tmp_path):
    source = """
        class Part(nn.Module):
            def forward(self, x): return torch.special.airy_ai(torch.linalg.qr(x).R)
        def Model(): return nn.Sequential(collections.OrderedDict(head=Part()))
        def get_inputs(): return torch.randn(4, 4)
    """
    with pytest.raises(ExportError, match=r"(?s)linalg_qr.* 'head'.*airy_ai.*torch_aot_library"):
        build(tmp_path, source)


def test_a_kernel_that_lacks_a_case_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.delitem(decompositions._TABLE, torch.ops.aten.convolution.default)
    source = with_forward("return nn.functional.conv3d(x, x)", "torch.ones(1, 1, 2, 2, 2)")
    with pytest.raises(ExportError, match="aten::convolution"):
        build(tmp_path, source)


def test_int8_is_a_quarter_of_the_size(tmp_path):
    source = with_layers("self.f = nn.Linear(512, 512)", "return self.f(x)", "torch.randn(2, 512)")
    built = build(tmp_path, source, seed=0, request=INT8)
    assert built.path.stat().st_size < 0.27 * 4 * 512 * 512


def test_an_unknown_option_is_refused(tmp_path):
    with pytest.raises(ExportError, match="`options`: 'fast'"):
        build(tmp_path, with_forward("return x + 1"), request={"options": {"fast": True}})


@pytest.mark.parametrize("calibration", [None, "get_data"])
def test_int8_fits_data_that_is_far_larger_than_the_example_inputs(tmp_path, calibration):
    narrowed = {"batch": (2, 2, 2)}
    built = build(
        tmp_path, WIDE, dims=BATCH, narrowed=narrowed, seed=0, calibration=calibration, request=INT8
    )
    x = torch.linspace(-200, 200, 64).reshape(2, 32)
    expected = built.model.module(x)
    assert (built.artifact(x) - expected).norm() < 0.02 * expected.norm()
    # The tests' own inputs are small, so a scale calibrated on large ones is too coarse.
    assert bool(built.failures()) == bool(calibration)
    assert not built.validation_failures()


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("get_wrong_data", "item 1 of `calibration` does not fit"),
        ("get_no_data", "no data for forward"),
    ],
)
def test_bad_calibration_data_is_refused(tmp_path, calibration, message):
    with pytest.raises(ExportError, match=message):
        build(tmp_path, WIDE, dims=BATCH, seed=0, calibration=calibration, request=INT8)


def test_nothing_to_quantize_is_refused(tmp_path):
    with pytest.raises(ExportError, match="can quantize no operator"):
        build(tmp_path, with_forward("return x.cos()"), request=INT8)


def test_what_xnnpack_would_get_wrong_is_computed_correctly(tmp_path):
    source = """
        F = nn.functional
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.w, self.b = nn.Parameter(torch.randn(7, 3)), nn.Parameter(torch.randn(3))
            def miscomputed(self, x):
                resized = F.interpolate(x, scale_factor=1.5, mode="bilinear")
                scaled = torch.addmm(self.b, x[0, 0], self.w, beta=0.5, alpha=2)
                return F.gelu(x, approximate="tanh"), resized, scaled
            def with_nan(self, x):
                y = x.log()
                return y.exp(), y.maximum(x), x.minimum(y), y.relu(), y.sigmoid(), y + x
            def aliased(self, x):
                y = x + x
                return x, y, y.clone(), y.cos(), y.permute(0, 3, 1, 2)
            def forward(self, x, y, z):
                return self.miscomputed(x), self.with_nan(y), self.aliased(z)
        def get_inputs(): return torch.randn(1, 2, 7, 7), torch.randn(3, 4), torch.randn(2, 3, 4, 5)
    """
    assert not build(tmp_path, source, seed=0).failures()


def test_what_xnnpack_fails_on_stays_portable(tmp_path):
    source = with_layers(
        "self.f = nn.Sequential(nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4));"
        " self.g = nn.Sequential(nn.ConvTranspose2d(4, 4, 2, groups=2), nn.BatchNorm2d(4))",
        "return self.f(x[0]), self.g(x[1])",
        "([torch.randn(batch, 4, length), torch.randn(batch, 4, length, 3)],)",
        "batch, length",
    )
    assert not build(tmp_path, source, dims=BATCH | {"length": (4, 6, 12)}, seed=0).failures()


def test_a_wrong_result_fails_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(xnnpack, "_is_unsafe", lambda node: False)
    body = "return F.interpolate(x, scale_factor=1.5, mode='bilinear')"
    with pytest.raises(ExportError, match="'output' of 'forward' is wrong"):
        build(tmp_path, with_layers("pass", body, "torch.randn(1, 2, 7, 7)"))


def test_as_strided_on_a_slice_is_refused(tmp_path):
    with pytest.raises(ExportError, match="as_strided"):
        build(tmp_path, with_forward("return (x + 1)[1:].as_strided((2, 2), (4, 1), 4)"))


def test_int8_keeps_integers_state_and_masks(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.f, self.g = nn.Linear(16, 16), nn.Linear(16, 16)
                self.register_buffer("step", torch.tensor(0))
                self.register_buffer("h", torch.zeros(8, 16))
            def attend(self, x, masked):
                return (self.f(x) @ x.T + torch.full((8, 8), masked).triu(1)).softmax(1) @ x
            def forward(self, x):
                self.step += 1
                self.h.copy_((self.f(x) + 3 * self.g(self.h)).tanh())
                attended = self.attend(x, -1e9), self.attend(x, -torch.inf)
                return self.f(x), self.step * 2, self.h.clone(), *attended
        def get_inputs(): return torch.randn(8, 16)
    """
    assert not build(tmp_path, source, seed=0, request=INT8).failures()


def test_attention_under_every_kind_of_mask(tmp_path):
    source = """
        attend = nn.functional.scaled_dot_product_attention
        class Model(nn.Module):
            def forward(self, q, k, v, mask):
                additive = torch.where(mask, k[:, :1, None, :, 0], -torch.inf)
                return (
                    attend(q, k, v),
                    attend(q, k, v, is_causal=True, scale=0.3),
                    attend(q, k, v, mask),
                    attend(q, k, v, additive),
                    attend(q, k[:, :1], v[:, :1], mask),
                )
        def get_inputs(batch, length):
            mask = torch.rand(batch, 1, 3, length) > 0.3
            mask[:, :, 1] = False
            q, k = torch.randn(batch, 2, 3, 8), torch.randn(batch, 2, length, 8)
            return q, k, torch.randn(batch, 2, length, 4), mask
    """
    built = build(tmp_path, source, dims=BATCH | {"length": (1, 5, 9)})
    assert not built.failures()
    # Only keys that all heads share are left to torch's own decomposition.
    assert built.manifest.details["operators"]["forward"]["portable"]["aten::eq"] == 1


def test_layers_share_the_work_on_a_mask_until_it_changes(tmp_path):
    source = """
        attend = nn.functional.scaled_dot_product_attention
        class Model(nn.Module):
            def forward(self, x, mask):
                mask = mask.clone()
                x = attend(x, x, x, mask)
                x = attend(x, x, x, mask)
                mask.logical_not_()
                return attend(x, x, x, mask)
        def get_inputs(batch):
            mask = torch.rand(batch, 1, 5, 5) > 0.5
            mask[:, :, 1] = False
            return torch.randn(batch, 2, 5, 8), mask
    """
    built = build(tmp_path, source, dims=BATCH)
    assert not built.failures()
    assert built.manifest.details["operators"]["forward"]["portable"]["aten::where"] == 2


def test_attention_over_a_derived_length_that_can_be_one(tmp_path):
    source = """
        class Model(nn.Module):
            def forward(self, q, k):
                return nn.functional.scaled_dot_product_attention(q, k[:, :, 1:], k[:, :, 1:])
        def get_inputs(n): return torch.randn(1, 2, 3, 8), torch.randn(1, 2, n, 8)
    """
    assert not build(tmp_path, source, dims={"n": (2, 5, 8)}).failures()


def test_int8_convolutions_need_no_calibration(tmp_path):
    layers = (
        "self.f = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(),"
        " nn.MaxPool2d(2), nn.Conv2d(16, 16, 3, groups=16), nn.Conv2d(16, 32, 1), nn.Flatten(),"
        " nn.Linear(288, 10))"
    )
    source = with_layers(layers, "return self.f(x)", "torch.randn(batch, 3, 12, 12)", "batch")
    built = build(tmp_path, source, dims=BATCH, seed=0, request=INT8)
    x = torch.randn(2, 3, 12, 12) * torch.tensor([1000, 0.1]).view(2, 1, 1, 1)
    for got, expected in zip(built.artifact(x), built.model.module(x), strict=True):
        assert (got - expected).norm() < 0.05 * expected.norm()


def test_methods_with_separate_weights_keep_their_own_for_the_fallback(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Conv1d(8, 8, 5, groups=8), nn.Conv1d(8, 8, 5, groups=8)
            def forward(self, x): return self.a(x)
            def other(self, x): return self.b(x)
        def get_inputs(): return torch.randn(1, 8, 9)
    """
    fields = {"methods": ["forward", "other"], "request": {"settings": {"separate_weights": True}}}
    built = Built(tmp_path, source, "executorch", ["model.pte", "model.ptd"], seed=0, **fields)
    x = torch.randn(1, 8, 9)
    x[0, 0, 0] = torch.inf
    for name in fields["methods"]:
        want = getattr(built.model.module, name)(x)
        torch.testing.assert_close(built.artifact.method(name)(x), want)


@pytest.mark.parametrize("groups", [1, 2])
def test_int8_without_calibration_takes_convolutions_before_a_relu(tmp_path, groups):
    source = f"""
        def Model(): return nn.Sequential(nn.Conv2d(4, 8, 3, groups={groups}), nn.ReLU())
        def get_inputs(): return torch.randn(2, 4, 9, 9)
    """
    assert not build(tmp_path, source, request=INT8, seed=0).validation_failures()
