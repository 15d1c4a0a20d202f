"""int4 weights on ExecuTorch."""

import pytest
import torch
from scratch_artifacts import Built

from torch_exporter.errors import ExportError

# It has a linear layer, one in GPT-2's form, one whose width is not whole groups, and a tied head.
MODEL = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.up = nn.Embedding(8192, 128), nn.Linear(128, 2048)
            self.down = nn.Parameter(torch.randn(2048, 40) / 45)
            self.odd = nn.Linear(40, 128)
            self.up.weight.data[0] = 0
        def forward(self, ids):
            x = self.table(ids)
            hidden = torch.addmm(torch.ones(40), self.up(x).relu().flatten(0, 1), self.down)
            return x, hidden, nn.functional.linear(self.odd(hidden), self.table.weight)
        def again(self, ids): return self.up(self.table(ids))
    def get_inputs(n): return torch.randint(8192, (2, n))
"""


def build(folder, source, keep_float=(), **fields):
    request = {"settings": {"quantize": "int4", "keep_float": keep_float}}
    return Built(folder, source, "executorch", ["model.pte"], request=request, seed=0, **fields)


@torch.no_grad()
def test_each_weight_is_stored_once_and_multiplied_by_xnnpack(tmp_path):
    built = build(tmp_path, MODEL, dims={"n": (1, 3, 9)}, methods=["forward", "again"])
    assert not built.failures() and not built.failures_from_cc("executorch")
    assert built.path.stat().st_size < 1.03 * (8192 * 136 + 2048 * 168 * 4.5 / 8 + 2048 * 4)
    portable = built.manifest.details["operators"]["forward"]["portable"]
    assert not [name for name in portable if "mm" in name or "linear" in name or "quant" in name]
    ids = torch.tensor([[0, 17, 8191], [5, 5, 6]])
    triples = zip(built.artifact(ids), built.model.module(ids), [0.01, 0.1, 0.1], strict=True)
    for got, want, most in triples:
        assert (got - want).norm() < most * want.norm()


def test_it_must_change_something(tmp_path):
    source = """
        def Model(): return nn.Sequential(nn.Linear(64, 8), nn.Linear(8, 8))
        def get_inputs(): return torch.randn(2, 64)
    """
    with pytest.raises(ExportError, match="would change nothing"):
        build(tmp_path, source, keep_float=["0"])
