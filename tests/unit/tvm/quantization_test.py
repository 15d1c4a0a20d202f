"""Weights in int8 and in half types, for the `quantize` and `precision` attributes."""

import pytest
import torch
from scratch_modules import build, build_to_run, build_variant

from torch_exporter.errors import ExportError

INT8 = {"settings": {"quantize": "int8"}}
BATCH = {"batch": (1, 8, 16)}
LEVELS = ["x86-64-v3", "x86-64-v4", "x86-64-v4-vnni"]
LINEAR = """
    def Model(): return nn.Linear(256, 64)
    def get_inputs(batch): return torch.randn(batch, 256)
"""
LAYERS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lines = nn.ModuleList([nn.Linear(n, m) for n, m in [(33, 5), (70, 41), (128, 16)]])
            self.stacked = nn.Parameter(torch.randn(3, 37, 9))
            self.images = nn.ModuleList([
                nn.Conv2d(3, 10, 7, stride=2, padding=3),
                nn.Conv2d(32, 40, 3, padding=1),
                nn.Conv2d(32, 9, 1, stride=2),
                nn.Conv2d(32, 12, 3, padding=2, dilation=2, groups=4),
                nn.Conv2d(12, 6, 3, groups=2),
                nn.ConvTranspose2d(32, 6, 3, stride=2),
            ])
            self.signal = nn.Conv1d(13, 8, 5, padding=1)
        def forward(self, x, image):
            return (
                *(each(x[..., : each.in_features] * 2) for each in self.lines),
                x[..., :37].transpose(0, 1) @ self.stacked,
                *(each(image[:, : each.in_channels]) for each in self.images),
                self.signal(image[:, :13, 0].relu()),
            )
    def get_inputs(batch): return torch.randn(batch, 3, 128), torch.randn(batch, 32, 9, 11) + 1
"""


def relative_errors(built, *inputs):
    """Returns the norm of each output's error, divided by that of the output."""
    with torch.no_grad():
        pairs = zip(built.artifact(*inputs), built.model.module(*inputs), strict=True)
        return [float((got - wanted).norm() / wanted.norm()) for got, wanted in pairs]


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return build(tmp_path_factory.mktemp("linear"), LINEAR, dims=BATCH, seed=0, request=INT8)


@pytest.mark.parametrize("cpu", LEVELS)
def test_int8_layers_of_every_shape(tmp_path, cpu):
    built = build_to_run(tmp_path, LAYERS, cpu=cpu, dims=BATCH, request=INT8)
    assert built.manifest.quantize == "int8"
    assert not built.failures()
    found = relative_errors(built, *built.model.inputs("forward", {"batch": 5}, 3).args)
    # Quantization costs about 1%. Groups of 6 channels stay in float32.
    assert max(found) < 0.03 and [each > 1e-4 for each in found] == [True] * 8 + [False, True, True]


@pytest.mark.parametrize("cpu", LEVELS)
def test_values_on_the_quantization_grid_come_out_exactly(tmp_path, cpu):
    """The largest weights and activations must not saturate when they are adjacent."""
    source = """
        def Model():
            layer = nn.Linear(64, 8, bias=False)
            layer.weight.data = torch.randint(-64, 65, (8, 64)).float()
            layer.weight.data[:, :4] = torch.tensor([64, 64, -64, -64])
            return layer
        def get_inputs(): return torch.randint(255, (6, 64)).float()
    """
    built = build_to_run(tmp_path, source, cpu=cpu, request=INT8)
    x = torch.randint(255, (6, 64)).float()
    x[:, :4] = 254
    x[3:] *= -1
    assert built.artifact(x).equal(built.model.module(x))


def test_rows_do_not_affect_each_other(linear):
    x = torch.randn(7, 256)
    x[1] *= 1e30
    x[2] *= 1e-20
    x[3], x[4, 9], x[5, 200] = 0, torch.nan, torch.inf
    got, wanted = linear.artifact(x), linear.model.module(x)
    assert got[0].equal(linear.artifact(x[:1])[0]) and got[3].equal(wanted[3])
    assert got[4:6].isnan().all()
    for row in (1, 2, 6):
        assert (got[row] - wanted[row]).abs().max() < 0.03 * wanted[row].abs().max()


def test_int8_weights_take_a_quarter_of_the_space(linear):
    assert linear.manifest.files[1].size < 256 * 64 * 1.1


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_weights_in_layers_of_every_shape(tmp_path, precision):
    request = {"settings": {"precision": precision}}
    built = build_variant(tmp_path, LAYERS, dims=BATCH, request=request)
    assert built.manifest.precision == precision and not built.failures()
    found = relative_errors(built, *built.model.inputs("forward", {"batch": 5}, 3).args)
    assert all(1e-5 < each < torch.finfo(getattr(torch, precision)).eps for each in found)


def test_half_weights_keep_rotary_angles(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("rates", 0.73 ** torch.arange(16.0))
                self.layer = nn.Linear(8, 8)
            def forward(self, positions):
                column, row = positions[:, None], self.rates[None]
                angles = column @ row, torch.einsum("bi,ij->bj", column, row)
                return torch.stack(angles).cos(), self.layer(positions.sin())
        def get_inputs(): return torch.arange(2000.0, 2008)
    """
    request = {"settings": {"precision": "bfloat16"}}
    assert not build(tmp_path, source, seed=0, request=request).failures()


def test_a_weight_that_overflows_float16_is_refused(tmp_path):
    source = """
        def Model():
            layer = nn.Linear(8, 8)
            layer.weight.data[2, 3] = 1e5
            return layer
        def get_inputs(): return torch.randn(2, 8)
    """
    with pytest.raises(ExportError, match=r"weight of 1e\+05 is too large for torch.float16"):
        build(tmp_path, source, seed=0, request={"settings": {"precision": "float16"}})


def test_quantize_is_refused_for_small_layers_and_other_cpus(tmp_path):
    with pytest.raises(ExportError, match="`quantize` would change nothing"):
        build(tmp_path / "a", LINEAR.replace("256", "8"), dims=BATCH, seed=0, request=INT8)
    with pytest.raises(ExportError, match="but the target is armv8-a"):
        build(tmp_path / "b", LINEAR, cpu="armv8-a", dims=BATCH, seed=0, request=INT8)


@pytest.mark.parametrize("cpu", LEVELS[1:])
def test_int8_compiles_for_avx512_whatever_this_cpu_has(tmp_path, cpu):
    built = build_variant(tmp_path, LAYERS, cpu=cpu, dims=BATCH, request=INT8)
    assert ("vpdpbusd" in (built.folder / "debug/module.py").read_text()) == cpu.endswith("vnni")


KEPT = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
            self.body_too, self.head = nn.Linear(64, 64), nn.ModuleDict({"out": nn.Linear(64, 64)})
            self.memory = nn.LSTM(64, 64)
        def forward(self, x):
            return self.body(x), self.body_too(x), self.head["out"](x), self.memory(x)[0]
    def get_inputs(batch): return torch.randn(batch, 2, 64)
"""


@pytest.mark.parametrize(
    ("patterns", "is_quantized"),
    [(["body", "*.out"], [False, True, False, True]), (["memory"], [True, True, True, False])],
)
def test_keep_float_exempts_submodules_and_what_lies_in_them(tmp_path, patterns, is_quantized):
    request = {"settings": {"quantize": "int8", "keep_float": patterns}}
    built = build_variant(tmp_path, KEPT, dims=BATCH, request=request)
    assert [each > 1e-4 for each in relative_errors(built, torch.randn(5, 2, 64))] == is_quantized


def test_a_misspelt_keep_float_is_refused(tmp_path):
    request = {"settings": {"quantize": "int8", "keep_float": ["head.otu"]}}
    with pytest.raises(
        ExportError, match=r"'head\.otu' matches no submodule.*closest are: head\.out"
    ):
        build_variant(tmp_path, KEPT, dims=BATCH, request=request)


@pytest.mark.parametrize("cpu", LEVELS[::2])
def test_large_images_stay_in_int8_for_a_depthwise_convolution(tmp_path, cpu):
    source = """
        def Model():
            layers = nn.Conv2d(8, 70, 1), nn.ReLU(), nn.Conv2d(70, 70, 3, 2, 1, groups=70)
            return nn.Sequential(*layers, nn.Conv2d(70, 8, 1))
        def get_inputs(batch, width): return torch.randn(batch, 8, 101, width)
    """
    dims = {"batch": (1, 2, 3), "width": (3, 150, 160)}
    built = build_to_run(tmp_path, source, cpu=cpu, dims=dims, request=INT8)
    assert not built.failures()
    assert 'dtype="uint8"' in (tmp_path / "debug/module.py").read_text()
    x = torch.randn(3, 8, 101, 7)
    x[1] *= 1e6
    x[2, 0, 50, 3] = torch.nan
    got, wanted = built.artifact(x), built.model.module(x)
    assert got.isnan().equal(wanted.isnan()) and got[0].equal(built.artifact(x[:1])[0])
    assert all((got[n] - wanted[n]).norm() < 0.03 * wanted[n].norm() for n in (0, 1))
