"""Weights that are quantized in groups: int4, and the int8 of a model with state."""

import pytest
import torch
from scratch_modules import build, build_to_run

from torch_exporter.errors import ExportError
from torch_kernels.quant.groups import block_words, grouped_words

# The depths are one group, an odd number of them and an even one.
LAYERS = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lines = nn.ModuleList(map(nn.Linear, [32, 96, 128], [5, 41, 300]))
            self.register_buffer("calls", torch.tensor(0))
        def forward(self, x):
            self.calls += 1
            return [each(x[:, : each.in_features]) for each in self.lines]
    def get_inputs(rows): return torch.randn(rows, 128)
"""
TIED = """
    class Model(nn.Module):
        def __init__(self): super().__init__(); self.table = nn.Embedding(11_001, 96)
        def forward(self, ids):
            x = self.table(ids)
            return x, nn.functional.linear(x, self.table.weight)
    def get_inputs(): return torch.tensor([0, 17, 11_000])
"""


def quantized(bits):
    return {"settings": {"quantize": f"int{bits}"}}


def dequantized(weight, bits):
    """Decodes a linear layer's weight by the layout that groups.py describes."""
    words = grouped_words(weight.T, bits).T.contiguous().unflatten(1, (-1, block_words(bits)))
    scales = words[..., :1].contiguous().view(torch.bfloat16)[..., None].float()
    levels = words[..., 1:].contiguous().view(torch.int8).unflatten(-1, (2, -1))
    if bits == 4:
        levels = torch.cat([levels & 15, (levels >> 4) & 15], -1) - 8
    return (levels * scales).flatten(1)[:, : weight.shape[1]]


def in_int8(x):
    groups = x.unflatten(1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).nan_to_num(0).round() * scales).flatten(1)


@pytest.mark.parametrize("cpu", ["x86-64-v3", "x86-64-v4", "x86-64-v4-vnni"])
@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_the_kernel_multiplies_the_rounded_numbers_exactly(tmp_path, bits, cpu):
    dims = {"rows": (1, 8, 40)}
    built = build_to_run(tmp_path, LAYERS, cpu=cpu, request=quantized(bits), dims=dims)
    assert not built.failures()
    # Whole numbers leave no rounding in doubt. The first rows would saturate a sum in int16.
    x = torch.randint(-127, 128, (13, 128)).float().index_fill(1, torch.arange(0, 128, 32), 127)
    x[0], x[1], x[2, :32] = 127, -127, 0
    x[3, 32:64] *= 1024
    for rows in 1, 2, 13:
        for got, layer in zip(built.artifact(x[:rows]), built.model.module.lines, strict=True):
            want = in_int8(x)[:rows, : layer.in_features] @ dequantized(layer.weight, bits).T
            torch.testing.assert_close(
                got, want + layer.bias, rtol=1e-4, atol=0.1 if rows > 3 else 1e-3
            )
    for special in torch.nan, torch.inf:
        x[1, 5] = special
        assert built.artifact(x)[2].isfinite().all(1).tolist() == [x != 1 for x in range(13)]


@pytest.mark.parametrize(("bits", "most"), [(4, 0.085), (8, 0.006)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_weights_of_any_size_are_rounded_closely(bits, most, size):
    weight = torch.randn(300, 96, generator=torch.Generator().manual_seed(0))
    weight[0] = 0
    error = dequantized(weight * size, bits) / size - weight
    assert error.norm() / weight.norm() < most


@pytest.mark.parametrize("bits", [4, 8])
def test_a_weight_that_is_not_finite_stays_so(bits):
    weight = torch.ones(3, 32)
    weight[0, 3], weight[1, 3] = torch.nan, torch.inf
    assert dequantized(weight, bits).isfinite().all(1).tolist() == [False, False, True]


@torch.no_grad()
def test_a_tied_table_is_stored_once_in_int8(tmp_path):
    built = build(tmp_path, TIED, request=quantized(4), seed=0)
    table, ids = built.model.module.table.weight, torch.tensor([0, 17, 11_000])
    assert torch.equal(built.artifact(ids)[0], dequantized(table, 8)[ids])
    assert not built.failures()
    # Its 96 channels take two blocks.
    assert (tmp_path / "model.weights.safetensors").stat().st_size < 11_100 * 2 * 68


def test_int4_must_change_something(tmp_path):
    source = "\ndef Model(): return nn.Linear(40, 8)\ndef get_inputs(): return torch.randn(2, 40)"
    with pytest.raises(ExportError, match="would change nothing"):
        build(tmp_path, source, request=quantized(4), seed=0)


@pytest.mark.parametrize(("keep_float", "matmuls"), [([], 3), (["k"], 4)])
def test_projections_of_one_input_are_one_matmul_unless_a_weight_is_shared(
    tmp_path, keep_float, matmuls
):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.q, self.k, self.shared = (nn.Linear(64, n) for n in (40, 8, 16))
                self.v = nn.Linear(64, 24, bias=False)
                self.register_buffer("calls", torch.tensor(0))
            def forward(self, x):
                self.calls += 1
                heads = self.q(x).view(-1, 5, 8) * self.k(x)[:, None]
                return heads, self.v(x), self.shared(x), self.shared(x * x)
        def get_inputs(rows): return torch.randn(rows, 64)
    """
    request = {"settings": {"quantize": "int8", "keep_float": keep_float}}
    built = build(tmp_path, source, request=request, dims={"rows": (1, 2, 9)}, seed=0)
    assert not built.failures()
    assert (tmp_path / "debug/module.py").read_text().count("cls.kernel_linear") == matmuls
