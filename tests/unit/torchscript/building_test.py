"""Tests torchscript_module's build, which must fail wherever TorchScript would be wrong."""

import json

import pytest
import safetensors.torch
import torch
from scratch_artifacts import Built
from scratch_models import load

import torch_artifacts
from torch_exporter import errors
from torch_exporter.packaging.torchscript import building

INNER = """
    Parts = collections.namedtuple("Parts", ["scaled", "rows"])
    class Model(nn.Linear):
        def forward(self, x, shifts):
            return Parts(super().forward(x) + shifts["a\\'b"], x.shape[0])
    def get_inputs(rows): return torch.randn(rows, 2), {"a\\'b": torch.randn(2)}
"""
OUTER = """
    class Model(nn.Module):
        def __init__(self, inner):
            super().__init__()
            {members}
        def forward(self, x):
            y = self.inner(x, {{"a\\'b": x[0]}})
            {body}
    def get_inputs(batch): return torch.randn(batch, 2)
"""


@pytest.fixture(scope="module")
def inner(tmp_path_factory):
    folder, fields = tmp_path_factory.mktemp("inner"), {"dims": {"rows": (1, 4, 9)}, "seed": 1}
    sizes = {"in_features": 2, "out_features": 2}
    Built(folder, INNER, "package", ["model.pt"], factory_args=sizes, **fields)
    spec = {"main": str(folder / "model.py"), "factory": "Model", "factory_args": repr(sizes)}
    (folder / "spec.json").write_text(json.dumps(spec | fields))
    return folder


def build(folder, inner, mode, body, members="", max_batch=9, source=None, **fields):
    source = source or OUTER.format(body=body, members=f"self.inner = inner; {members}")
    submodels = {"inner": str(inner / "spec.json")}
    model = load(folder, source, dims={"batch": (1, 3, max_batch)}, submodels=submodels, **fields)
    manifest = building.build(
        model, {"inner": inner / "model.manifest.json"}, mode, folder / "m.pt"
    )
    manifest.write(folder / "m.manifest.json")
    return torch_artifacts.load(folder / "m.pt")


def test_a_checkpoint_holds_only_the_modules_own_weights(tmp_path, inner):
    safetensors.torch.save_file({"gain": torch.tensor(3.0)}, tmp_path / "own.safetensors")
    members, body = (
        "self.gain = nn.Parameter(torch.rand(()))",
        "return y.scaled * y.rows * self.gain",
    )
    module = build(tmp_path, inner, "script", body, members, weights=["own.safetensors"])
    x = torch.randn(5, 2)
    scaled, _ = torch_artifacts.load(inner / "model.pt")(x, {"a'b": x[0]})
    torch.testing.assert_close(module(x), scaled * 15)
    assert not module.manifest.signature.state


def test_a_trace_keeps_state_that_changes_in_place_and_no_other(tmp_path, inner):
    source = """
        class Model(nn.Module):
            def __init__(self, inner):
                super().__init__()
                self.inner = inner
                self.register_buffer("count", torch.tensor(7))
            def forward(self, x):
                {}
                return x * self.count
        def get_inputs(batch): return torch.randn(batch, 2)
    """
    module = build(tmp_path, inner, "trace", "", source=source.format("self.count.add_(1)"))
    assert [module(torch.ones(1, 2))[0, 0] for _ in range(2)] == [8, 9]
    with pytest.raises(errors.ExportError, match="loses assignments"):
        build(tmp_path, inner, "trace", "", source=source.format("self.count = self.count + 1"))


@pytest.mark.parametrize(
    ("mode", "body", "fields", "message"),
    [
        ("trace", "return y[0] if x.sum() > 0 else x", {}, 'Use `mode = "script"`'),
        ("trace", "return y[0] * y.rows", {}, "Converting a tensor to a Python integer"),
        ("trace", "return y[0] * torch.equal(x, x + 1)", {}, "what `equal` gave"),
        ("trace", "return y[0] + (x.data.max() > 50)", {}, "what `data` gave"),
        ("trace", "return y[0] + torch.tensor([x.max() > 50])", {}, "what `tensor` gave"),
        (
            "trace",
            "return x * self.n.add_(1)",
            {"members": "self.n = torch.ones(())"},
            "'n', which",
        ),
        (
            "script",
            "return y[0]",
            {"members": "[each.data.zero_() for each in inner.parameters()]"},
            "'weight' of 'inner'",
        ),
        ("script", "return y[0]", {"members": "self.register_forward_hook(print)"}, "own hooks"),
        ("script", "return y[0]", {"max_batch": 20}, "dim 'rows' must be from 1 to 9"),
        ("script", "x += 1; return y[0]", {}, "changes its input 'x'"),
        ("script", "self.n += 1; return y[0] * self.n", {"members": "self.n = 1"}, "not a buffer"),
        (
            "script",
            "return self.own(y[0])",
            {"members": "self.own = nn.Linear(2, 2)"},
            "own.weight",
        ),
        ("script", "return y[0] + torch.rand(2)", {}, "differs from eager"),
        ("script", "return y[0]", {"members": "del self.inner"}, "keep 'inner' as a submodule"),
    ],
)
def test_unsupported_modules_are_explained(tmp_path, inner, mode, body, fields, message):
    with pytest.raises(errors.ExportError) as failure:
        build(tmp_path, inner, mode, body, **fields)
    assert message in errors.explain(failure.value, tmp_path)
