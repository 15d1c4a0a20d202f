"""What Inductor would get wrong, or is asked wrongly."""

import os
from pathlib import Path

import pytest
from scratch_artifacts import Built, compiler
from scratch_models import (
    captured,
    compile_request,
    with_bottleneck,
    with_forward,
    with_large_weight,
)

from torch_exporter.backends.aoti import compiling
from torch_exporter.errors import ExportError

COMPILER = Path(
    os.environ["COMPILER_FILES"].split()[-1], "bin/x86_64-conda-linux-gnu-g++"
).absolute()


def build(folder, source, settings=None, **fields):
    request = {"cpu": "x86-64-v3", "compiler": compiler(), "settings": settings or {}}
    return Built(folder, source, "aoti", ["m.pt2"], request=request, **fields)


@pytest.mark.parametrize("pool", ["adaptive_avg_pool2d(x, 7)", "adaptive_max_pool2d(x, 2)"])
def test_a_dim_that_inductor_fixes_is_refused(tmp_path, pool):
    source = with_forward(f"return nn.functional.{pool}", "torch.randn(1, 2, h, 28)", sizes="h")
    model = captured(tmp_path, source, dims={"h": (14, 28, 56)})
    with pytest.raises(ExportError, match="Inductor does not allow every size of dim h"):
        compiling.compile(compile_request(tmp_path, model, cpu="x86-64-v3", compiler=str(COMPILER)))


@pytest.mark.parametrize("key", ["cpp.no_such_option", "cpp.march", "max_autotune"])
def test_options_that_would_not_apply_are_refused(tmp_path, key):
    model = captured(tmp_path, with_forward("return x + 1"))
    with pytest.raises(ExportError, match=f"`options`: '{key}'"):
        compiling.compile(compile_request(tmp_path, model, cpu="x86-64-v3", options={key: 1}))


def test_a_cut_that_overruns_the_smallest_size_is_refused(tmp_path):
    source = with_forward("return x[:2].sum(0)", "torch.randn(n, 5)", sizes="n")
    model = captured(tmp_path, source, dims={"n": (1, 4, 9)})
    with pytest.raises(ExportError, match="axis of length 1, which the cut does not fit"):
        compiling.compile(compile_request(tmp_path, model, cpu="x86-64-v3", compiler=str(COMPILER)))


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
def test_a_weight_that_float16_cannot_hold_is_refused(tmp_path, body):
    with pytest.raises(ExportError, match=r"is too large for torch\.float16"):
        build(tmp_path, with_large_weight(body), {"precision": "float16"})


def test_a_precision_that_would_only_loosen_the_tests_is_refused(tmp_path):
    with pytest.raises(ExportError, match="`precision` would change nothing"):
        build(tmp_path, with_forward("return x.sin()"), {"precision": "bfloat16"})


@pytest.mark.parametrize(
    ("channels", "kernel", "layout"),
    [(8, 8, "contiguous_format"), (1, 3, "contiguous_format"), (2, 3, "channels_last")],
)
def test_one_pixel_or_one_channel_passes_on_the_traced_layout(tmp_path, layout, channels, kernel):
    assert not build(tmp_path, with_bottleneck(channels, kernel, layout), seed=0).failures()
