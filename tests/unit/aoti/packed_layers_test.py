"""Tests the kernels that run AOTInductor's convolutions and linear layers."""

import shutil

import pytest
import torch
from scratch_artifacts import Built, compiler
from scratch_models import with_expressions

from torch_exporter.backends.aoti import cpp_build
from torch_exporter.hardware import runnable_levels

LAYERS = """
    nn.Sequential(nn.Conv2d(3, 21, 7, 2, 3), norm(21), nn.ReLU6())
    nn.Sequential(nn.Conv2d(48, 70, 3, padding=1, bias=False), norm(70, affine=False), nn.SiLU())
    nn.Sequential(nn.Conv2d(48, 160, 1), nn.Conv2d(160, 40, 3, padding=(2, 0), groups=2), nn.GELU())
    nn.Sequential(nn.Conv2d(48, 20, (2, 3), (2, 1), (0, 4), (1, 3), groups=4), nn.Hardswish())
    nn.Sequential(nn.Conv2d(48, 261, 1, 2), nn.Conv2d(261, 261, 5, 2, 2, groups=261), nn.Sigmoid())
    nn.Sequential(nn.Conv2d(48, 48, 3, padding="same", dilation=2, groups=48), nn.Hardtanh(-0.1, 2))
    nn.Sequential(nn.Flatten(2), nn.Conv1d(48, 9, 4, 3, 1), norm(9, kind=nn.BatchNorm1d))
    nn.Sequential(nn.Linear(11, 3001), nn.GELU("tanh"), nn.Linear(3001, 17))
"""
NORM = """
        def norm(channels, kind=nn.BatchNorm2d, **options):
            layer = kind(channels, **options)
            for each in (layer.running_mean, layer.running_var, *layer.parameters()):
                each.data.uniform_(0.5, 2)
            return layer
"""
DIMS = {"batch": (1, 2, 3), "height": (4, 13, 40)}


def build(folder, expressions, members, cpu="x86-64-v3"):
    inputs = {"x": "torch.randn(batch, 48, height, 11)"}
    source = NORM + with_expressions(expressions, inputs, members, DIMS)
    request = {"cpu": cpu, "compiler": compiler()}
    return Built(folder, source, "aoti", ["m.pt2"], request=request, dims=DIMS, seed=0)


def calls_of_the_kernels(built):
    wrapper = (built.folder / "debug/forward.wrapper.cpp").read_text()
    return wrapper.count("CHECK(aoti_torch_cpu_packed_layer(")


@pytest.fixture(scope="module", params=["x86-64-v3", "x86-64-v4"])
def layers(request, tmp_path_factory):
    lines, folder = LAYERS.strip().splitlines(), tmp_path_factory.mktemp("layers")
    members = f"self.layers = nn.ModuleList([{', '.join(map(str.strip, lines))}])"
    expressions = "self.layers[0](x[:, :3]), *(each(x) for each in self.layers[1:])"
    if runnable_levels([request.param]):
        return build(folder, expressions, members, request.param)
    # This CPU lacks AVX-512, so the compiler makes each of those vectors from two of its own.
    kernels = shutil.copytree(cpp_build._KERNELS, folder / "wide")
    text = (kernels / "vectors.h").read_text().replace("kLanes = 8;", "kLanes = 16;")
    start, end = text.index("  return _mm256_min_ps"), text.rindex("#endif")
    text = f"{text[:start]} x = x < low ? low : x; return x > high ? high : x;\n{text[end:]}"
    (kernels / "vectors.h").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpp_build, "_KERNELS", kernels)
        return build(folder, expressions, members)


def test_layers_of_every_shape(layers):
    assert calls_of_the_kernels(layers) == 11
    assert not layers.failures()


@pytest.mark.parametrize("special", [torch.nan, torch.inf, -1e30, 1e7])
def test_special_values_reach_only_the_outputs_that_read_them(layers, special):
    x = torch.randn(2, 48, 20, 11)
    with torch.no_grad():
        (plain,) = layers.model.module(x).values()
        x[0, 1, 9, 4] = special
        (got,), (wanted,) = layers.artifact(x).values(), layers.model.module(x).values()
    for number, (ours, eager) in enumerate(zip(got, wanted, strict=True)):
        assert ours.isfinite().equal(eager.isfinite()), number
        # Those that read it may differ in how their huge terms cancel.
        is_far = eager == plain[number]
        torch.testing.assert_close(ours[is_far], eager[is_far], rtol=1e-4, atol=1e-4)


def test_what_is_fused_and_what_is_left_alone(tmp_path):
    expressions = """
        (self.a(x) + x).relu(), self.b(x) + x[:1], torch.add(self.c(x), x, alpha=2)
        (lambda y: y + y)(self.a(x)), (lambda y: (y.relu(), y))(self.b(x))
        (self.a(x) + self.b(x)).flatten(1), self.c(x).view(x.shape[0], -1)
        x @ self.w, torch.addmm(self.w2[0], x[0, 0], self.w), x @ self.w2 + self.w2[0]
        self.memory(x[:, 0].transpose(0, 1))[0], self.even(x)
        (x[0, 0, :, :1].expand(-1, 40).t().contiguous().t() + x[0, 0] @ self.w).as_strided([9], [2])
    """
    members = (
        "self.a, self.b, self.c = (nn.Conv2d(48, 48, 1) for _ in range(3));"
        " self.w, self.w2 = (nn.Parameter(torch.randn(11, 40)) for _ in range(2));"
        " self.memory, self.even = nn.GRU(11, 20), nn.Conv2d(48, 8, 2, padding='same')"
    )
    built = build(tmp_path, expressions, members)
    assert calls_of_the_kernels(built) == 13
    assert not built.failures()
