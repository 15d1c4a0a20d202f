"""Checks what the back end refuses, and what its output depends on."""

import re
from pathlib import Path

import pytest
import sympy
import torch
from scratch_models import load, with_forward
from scratch_modules import build
from torch.utils._sympy.functions import FloorDiv

import torch_artifacts
import torch_kernels
from torch_artifacts.signature import Dim
from torch_exporter import backends
from torch_exporter.capture.capture import capture
from torch_exporter.capture.files import Weights
from torch_exporter.errors import ExportError
from torch_kernels.ir.sizes import UNBOUNDED, Ranges

NORMALIZED = """
    def Model():
        model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Flatten(), nn.Linear(12, 5))
        model[1].running_mean.normal_()
        model[1].running_var.uniform_(1, 2)
        return model
    def get_inputs(): return torch.randn(1, 2, 4, 4)
"""


def test_new_weights_and_buffers_need_only_a_link(tmp_path):
    first = build(tmp_path / "first", NORMALIZED, seed=1)
    retrained, x = load(tmp_path, NORMALIZED, seed=2), torch.randn(1, 2, 4, 4)
    capture(retrained).write(tmp_path / "graph", tmp_path / "weights", tmp_path / "signature")
    assert (tmp_path / "graph").read_bytes() == (first.folder / "graph").read_bytes()

    files, manifest = [tmp_path / "new.so", tmp_path / "new.data"], tmp_path / "new.manifest.json"
    weights = Weights(tmp_path / "weights")
    backends.link("torch_exporter.backends.tvm", first.folder / "code", weights, files, manifest)
    result = torch_artifacts.load(manifest)(x)
    torch.testing.assert_close(result, retrained.entry_point("forward")(x))
    assert not torch.allclose(result, first.artifact(x))


def test_bytes_depend_on_neither_the_folder_nor_earlier_builds(tmp_path):
    first, second = (build(tmp_path / name, NORMALIZED, seed=1) for name in ("a", "other"))
    for name in ("model.so", "model.weights.safetensors", "model.manifest.json"):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()


def test_every_missing_operator_is_named(tmp_path):
    source = """
        class Part(nn.Module):
            def forward(self, x): return torch.special.airy_ai(torch.linalg.qr(x).R[x > 0])
        def Model(): return nn.Sequential(collections.OrderedDict(head=Part()))
        def get_inputs(): return torch.randn(4, 4)
    """
    with pytest.raises(ExportError) as error:
        build(tmp_path, source)
    assert str(error.value).splitlines()[:3] == [
        "TVM lacks these operators:",
        "  aten.linalg_qr.default (in submodule 'head')",
        "  aten.special_airy_ai.default (in submodule 'head')",
    ]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cpu": "skylak"}, "`cpu` is 'skylak'"),
        ({"options": {"opt_level": 3}}, "`options` has 'opt_level'"),
        ({"options": {"winograd": 3}}, "must be 0, 2 or 4"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, fields, message):
    with pytest.raises(ExportError, match=message):
        build(tmp_path, with_forward("return x + 1"), request=fields)


def test_outputs_share_memory_with_nothing(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(3))
                self.register_buffer("total", torch.zeros(3))
            def forward(self, x):
                self.total += x
                doubled = x * 2
                return x, self.weight, self.total, doubled, doubled, doubled[1:]
        def get_inputs(): return torch.randn(3)
    """
    module, x = build(tmp_path, source).artifact, torch.ones(3)
    for each in (first := module(x)):
        each += 10
    second = module(x)
    assert [each[0].item() for each in first] == [11, 11, 11, 12, 12, 12]
    assert [each[0].item() for each in second] == [1, 1, 2, 2, 2, 2]


def test_channels_last_state_and_axes_that_follow_a_dim(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                start = torch.arange(24.0).view(1, 2, 3, 4)
                self.register_buffer("mean", start.to(memory_format=torch.channels_last))
            def forward(self, x, y):
                self.mean += x.mean(0)
                return self.mean + x, y[::2]
        def get_inputs(n): return torch.randn(2 * n, 2, 3, 4), torch.randn(2 * n + 3)
    """
    assert not build(tmp_path, source, dims={"n": (1, 2, 6)}).failures()


SLICES = [
    "x[:2].sum(0)",
    "x[-2:].sum(0)",
    "x[x.shape[0] - 2] * 2",
    "((y := x * 2)[x.shape[0] - 2].fill_(7), y)[1]",
]


def test_slices_that_overrun_the_smallest_size(tmp_path):
    source = with_forward(f"return {', '.join(SLICES)}", "torch.randn(n, 5)", sizes="n")
    assert not build(tmp_path, source, dims={"n": (1, 4, 9)}).failures()


def test_as_strided_on_a_view_of_a_weight_is_refused(tmp_path):
    source = """
        class Model(nn.Linear):
            def __init__(self): super().__init__(6, 6)
            def forward(self, x): return self.weight.t().as_strided((3, 3), (6, 1)) + x
        def get_inputs(): return torch.randn(3, 3)
    """
    with pytest.raises(ExportError, match="not whole and contiguous"):
        build(tmp_path, source, seed=0)


@pytest.mark.parametrize(
    ("files", "forbidden"),
    [
        ("**/*.py", "torch_exporter"),
        ("ops/*.py", r"tvm|torch_kernels\.(cpu|cuda)"),
        ("ir/*.py", r"torch_kernels\.(ops|cpu|cuda)"),
    ],
)
def test_imports_in_the_kernel_compiler_point_one_way(files, forbidden):
    paths = list(Path(torch_kernels.__file__).parent.glob(files))
    pattern = re.compile(rf"^ *(from|import) ({forbidden})\b", re.MULTILINE)
    assert paths and not [path for path in paths if pattern.search(path.read_text())]


def test_a_size_whose_divisor_may_be_zero_has_the_default_bound():
    length = sympy.Symbol("length", integer=True, positive=True)
    ranges = Ranges({length: Dim(1, 7, 48)})
    assert ranges.upper_bound(FloorDiv(8, FloorDiv(length, 8))) == UNBOUNDED
    assert ranges.upper_bound(length + 1) == 49
