"""Tests on the CPU that everything around the engines gives eager's results."""

from pathlib import Path

import pytest
from scratch_engines import SPLIT, build, engines_of, example, failures_on_cpu
from scratch_models import with_expressions, with_forward

from torch_artifacts.testing.cases import CaseFile
from torch_exporter.errors import ExportError

RECOMMENDER = {"factory": "Recommender", "dims": {"batch": (1, 64, 2048), "sequence": (1, 20, 100)}}
DECODER = {
    "factory": "Decoder",
    "dims": {"prompt": (1, 4, 16)},
    "methods": ["prefill", "decode"],
    "inputs": {"prefill": "prefill_inputs", "decode": "decode_inputs"},
    "cases": "get_cases",
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"precision": "float16"},
        SPLIT | {"torch_executed_modules": ["tables"]},
        SPLIT | {"torch_executed_ops": ["aten.embedding", "aten.layer_norm.default"]},
    ],
)
def test_the_recommender_gives_its_references(tmp_path, settings):
    built = build(tmp_path, example("recommender"), settings=settings, **RECOMMENDER)
    assert not failures_on_cpu(
        built, CaseFile.read(Path("models/recommender.references.safetensors"))
    )
    assert not failures_on_cpu(built)


def test_methods_share_state(tmp_path):
    assert not failures_on_cpu(build(tmp_path, example("decoder"), settings=SPLIT, **DECODER))


def test_one_engine_cannot_hold_two_methods(tmp_path):
    with pytest.raises(ExportError, match="holds one method, but the model has prefill, decode"):
        build(tmp_path, example("decoder"), **DECODER)


@pytest.mark.parametrize(
    ("body", "in_torch"),
    [
        ("(x.T + 1).lgamma().T.view(-1)", []),
        ("(x.lgamma()[:, 1:] * 2).exp()", ["aten.slice"]),
        ("x.lgamma().sum(1) + torch.arange(x.shape[0] * 2)[::2]", ["aten.arange"]),
        ("(x + 1).lgamma().reshape(x.shape[0] * 2, 2).relu() / x.shape[0]", []),
        ("(x * 2).double().cumsum(0).float().tanh(), x, x[0]", []),
        ("(x * 2)[x > 0].sum() + x.relu()", []),
        ("(x + 1).sort(1)[1] * 2, x.max(1)[0].relu()", ["aten.sort"]),
    ],
)
def test_sizes_and_views_cross_between_torch_and_engines(tmp_path, body, in_torch):
    source = with_forward(f"return {body}", "torch.rand(rows, 4) + 1", sizes="rows")
    settings = SPLIT | {"torch_executed_ops": in_torch}
    built = build(tmp_path, source, dims={"rows": (1, 3, 9)}, settings=settings)
    assert engines_of(built) and built.manifest.details["methods"]["forward"]["torch"]
    assert not failures_on_cpu(built)


def test_loops_and_branches_stay_in_torch(tmp_path):
    expressions = """
        self.gru(x.relu())
        torch.cond(x.sum() > 0, lambda: x.sin(), lambda: x[x.argmax(1) % x.shape[0]] * 1).exp()
        torch.cond(x.sum() > 0, lambda: (x.sin(), 2), lambda: (x.cos(), 1))[1] * x
        x[x[:, 0] > 0][:2] + x.shape[0] / 2
    """
    dims = {"n": (2, 3, 9)}
    source = with_expressions(
        expressions, {"x": "torch.randn(n, 4)"}, "self.gru = nn.GRU(4, 3)", dims
    )
    built = build(tmp_path, source, dims=dims, settings=SPLIT)
    assert engines_of(built) and not failures_on_cpu(built)


def test_a_weight_that_is_returned_is_a_copy(tmp_path):
    source = """
        class Model(nn.Linear):
            def forward(self, x): return super().forward(x).lgamma(), self.bias
        def get_inputs(): return torch.randn(2, 4)
    """
    sizes = {"in_features": 4, "out_features": 3}
    assert not failures_on_cpu(build(tmp_path, source, factory_args=sizes, settings=SPLIT))


def test_images_in_channels_last_and_masked_attention(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8))
            def forward(self, image, mask):
                x = self.stem(image)
                return x, nn.functional.scaled_dot_product_attention(x, x, x, mask)
        def get_inputs(batch):
            image = torch.randn(batch, 3, 6, 8).to(memory_format=torch.channels_last)
            return image, (torch.rand(batch, 1, 6, 6) < 0.5) | torch.eye(6).bool()
    """
    assert not failures_on_cpu(build(tmp_path, source, dims={"batch": (1, 2, 4)}))


def test_decomposed_attention_gives_zeros_where_no_key_is_seen(tmp_path):
    body = "return nn.functional.scaled_dot_product_attention(x, x, x, x[..., :1] > 0) * 2"
    source = with_forward(body, "torch.randn(2, 2, 8, 16)")
    assert not failures_on_cpu(build(tmp_path, source, options={"decompose_attention": True}))


def test_decompositions_keep_the_result_at_every_size(tmp_path):
    expressions = """
        (x * 100).log_softmax(1)
        x.select_scatter(x[0] + 1, 0, -1), x.select_scatter(x[:, 0], -1, 2)
        x[:1].repeat(x.shape[0], 2), x.slice_scatter(x[:1] * 2, 0, 0, 1)
        x.scatter_add(0, (x > 9).long(), x), torch.view_as_real(torch.fft.rfft(x))
        x.var(0, correction=0), x.std(1), x.var()
        (x - 9).scatter_reduce(1, (x > 0).long(), x - 9, 'amax').exp()
    """
    dims = {"rows": (1, 3, 9)}
    source = with_expressions(expressions, {"x": "torch.randn(rows, 4)"}, dims=dims)
    assert not failures_on_cpu(build(tmp_path, source, dims=dims, settings=SPLIT))


def test_an_operator_that_fails_to_convert_is_named_or_stays_in_torch(tmp_path):
    body, dims = "return nn.AdaptiveAvgPool2d(3)(x).relu()", {"side": (5, 7, 9)}
    source = with_forward(body, "torch.randn(1, 2, side, 8)", sizes="side")
    with pytest.raises(ExportError, match=r"convert aten.adaptive_avg_pool2d.*require_full_comp"):
        build(tmp_path, source, dims=dims)
    assert not failures_on_cpu(build(tmp_path, source, dims=dims, settings=SPLIT))
