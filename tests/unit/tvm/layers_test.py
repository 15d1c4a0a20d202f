"""The kernels with schedules agree with eager PyTorch, at sizes that fill no tile."""

import pytest
import safetensors.torch
import torch
from scratch_modules import cpu_only, disagreements

from torch_artifacts import LoadError, preflight
from torch_exporter.hardware import cpu_target

IMAGES = {"x": "torch.randn(batch, 6, height, 11)"}
IMAGE_DIMS = {"batch": (1, 2, 5), "height": (7, 9, 20)}


def layers(folder, definitions, inputs, **fields):
    lines = [line.strip() for line in definitions.strip().splitlines()]
    members = f"self.layers = nn.ModuleList([{', '.join(lines)}])"
    expressions = "\n".join(f"self.layers[{number}](x)" for number in range(len(lines)))
    return disagreements(folder, expressions, inputs, members=members, **fields)


@pytest.fixture(
    params=["x86-64-v3", *(pytest.param(f"x86-64-v{n}", marks=cpu_only) for n in (2, 4))]
)
def cpu(request):
    try:
        preflight.check_hardware(cpu_target(request.param), None)
    except LoadError as error:
        pytest.skip(str(error))
    return request.param


def test_matrix_products(tmp_path, cpu):
    expressions = """
        self.wide(x).relu(), self.narrow(x), x @ x.mT, x.mT @ x, x[..., :4] @ x[:, :1, :4].mT
        x @ x[0, 0], torch.addmm(x[0], x[0], self.square, beta=0.5, alpha=2), x + x @ self.square
    """
    members = (
        "self.wide = nn.Linear(21, 70); self.narrow = nn.Linear(21, 2); "
        "self.square = nn.Parameter(torch.randn(21, 21))"
    )
    inputs, dims = {"x": "torch.randn(batch, rows, 21)"}, {"batch": (1, 2, 3), "rows": (1, 13, 300)}
    assert not disagreements(tmp_path, expressions, inputs, members=members, dims=dims, cpu=cpu)


def test_convolutions(tmp_path):
    definitions = """
        nn.Conv2d(6, 20, 3, padding=1)
        nn.Conv2d(6, 5, (1, 4), stride=(2, 3), bias=False)
        nn.Conv2d(6, 9, 3, padding=(2, 0), dilation=2, groups=3)
        nn.Conv2d(6, 6, 3, stride=2, padding=1, groups=6)
        nn.Conv2d(6, 12, 2, padding="same", groups=6)
        nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect")
        nn.ConvTranspose2d(6, 4, 3, stride=2, padding=1, output_padding=1, groups=2)
        nn.Sequential(nn.Flatten(2), nn.Conv1d(6, 7, 5, stride=2))
        nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv3d(2, 3, 2, padding=1))
    """
    assert not layers(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS)


@cpu_only
@pytest.mark.parametrize("tile", [0, 2, 4])
def test_winograd(tmp_path, tile):
    definitions = """
        nn.Sequential(nn.Conv2d(35, 33, 3, padding=1), nn.BatchNorm2d(33), nn.ReLU())
        nn.Conv2d(35, 32, 3, padding=(0, 2))
    """
    inputs = {"x": "torch.randn(batch, 35, height, 23).to(memory_format=torch.channels_last)"}
    dims, request = {"batch": (1, 2, 3), "height": (4, 21, 30)}, {"options": {"winograd": tile}}
    assert not layers(tmp_path, definitions, inputs, dims=dims, request=request)
    assert ("winograd" in (tmp_path / "debug/module.py").read_text()) == bool(tile)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_weights(tmp_path, precision):
    definitions = "nn.Conv2d(6, 20, 3, padding=1) \n nn.Linear(11, 9)"
    request = {"settings": {"precision": precision}}
    assert not layers(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS, request=request)
    weights = safetensors.torch.load_file(tmp_path / "model.weights.safetensors")
    stored = {"float16": torch.float16, "bfloat16": torch.int16}[precision]  # As its bits.
    assert stored in {each.dtype for each in weights.values()}


def test_pooling_and_normalization(tmp_path):
    definitions = """
        nn.MaxPool2d(3, 2, 1)
        nn.MaxPool2d(2, dilation=2)
        nn.AvgPool2d(3, 2, 1, count_include_pad=False)
        nn.AdaptiveAvgPool2d(1)
        nn.AdaptiveAvgPool2d((2, 3))
        nn.AdaptiveMaxPool2d((2, 3), return_indices=True)
        nn.Sequential(nn.Conv2d(6, 9, 1), nn.AdaptiveMaxPool2d(1))
        nn.Sequential(nn.Unflatten(1, (2, 3)), nn.AdaptiveAvgPool3d(2))
        nn.Upsample(scale_factor=2, mode="bilinear")
        nn.GroupNorm(2, 6)
        nn.InstanceNorm2d(6, affine=True)
        nn.LayerNorm(11)
        nn.RMSNorm(11)
    """
    assert not layers(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS)


def test_long_rows_of_every_type(tmp_path):
    expressions = """
        x.sum(), x.softmax(1), x.T.amax(0), x.argmax(1), (x > 3).any(1), x.double().var(1)
        (x * 9).to(torch.int8).amin(1), x.half().logsumexp(1), x.T.contiguous().mean(0)
    """
    inputs, dims = {"x": "torch.randn(3, length)"}, {"length": (1, 700, 5000)}
    assert not disagreements(tmp_path, expressions, inputs, dims=dims)


def test_layer_norm_far_from_zero(tmp_path):
    inputs = {"x": "torch.randn(3, 500) + 100"}
    assert not layers(tmp_path, "nn.LayerNorm(500)", inputs)


def test_attention(tmp_path, cpu):
    attend = "F.scaled_dot_product_attention"
    expressions = f"""
        {attend}(q, k, k[..., :7]), {attend}(q, k, k, is_causal=True, scale=0.2)
        {attend}(q, k, k, mask), {attend}(q, k, k, mask.float().log() + 1)
        {attend}(q, k[:, :2], k[:, 2:], enable_gqa=True), {attend}(q[0], k[0, :1], k[0, :1])
    """
    inputs = {
        "q": "torch.randn(2, 4, queries, 20)",
        "k": "torch.randn(2, 4, keys, 20)",
        "mask": "torch.rand(2, 1, queries, keys) < 0.5",
    }
    dims = {"queries": (1, 7, 40), "keys": (1, 19, 70)}
    assert not disagreements(tmp_path, expressions, inputs, dims=dims, cpu=cpu)


def test_whole_layers(tmp_path):
    definitions = """
        nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        nn.LSTM(16, 8, batch_first=True)
        nn.GRU(16, 8, batch_first=True, bidirectional=True)
    """
    assert not layers(tmp_path, definitions, {"x": "torch.randn(2, 3, 16)"})
