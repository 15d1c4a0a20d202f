"""Tests which checkpoints load into a model, and the messages for those that do not."""

import argparse
import json
import pathlib
from unittest import mock

import numpy
import pytest
import safetensors.torch
import torch
from scratch_models import captured, load, refusal

from torch_exporter.capture import graph_json

MODEL = """
    def Model(): return nn.Linear(2, 1)
    def get_inputs(): return torch.randn(2)
"""
WEIGHTS = {"weight": torch.tensor([[1.5, -2.0]]), "bias": torch.tensor([0.25])}


def prefixed(prefix):
    return {prefix + key: value for key, value in WEIGHTS.items()}


def assert_loads(folder, *files, **attributes):
    """Asserts that the files give WEIGHTS and the usual graph, which is all that back ends see."""
    model = captured(folder, MODEL, weights=files, **attributes)
    torch.testing.assert_close(model.tensors, WEIGHTS, rtol=0, atol=0)
    assert graph_json.dumps(model.graph) == graph_json.dumps(captured(folder, MODEL, seed=0).graph)


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS,
        {"state_dict": WEIGHTS, "optimizer": {"step": 3}},
        {"model": prefixed("module."), "epoch": 1},
        {"model": WEIGHTS, "args": argparse.Namespace(lr=0.1), "best": numpy.float64(0.9)},
        prefixed("_orig_mod.module."),
        {key: value.half() for key, value in WEIGHTS.items()},
    ],
)
def test_common_checkpoint_layouts_load(tmp_path, content):
    torch.save(content, tmp_path / "saved.pt")
    assert_loads(tmp_path, "saved.pt")


def test_tensors_saved_on_a_gpu(tmp_path):
    # Only this tag distinguishes a file that was saved on a GPU.
    with mock.patch.object(torch.serialization, "location_tag", lambda _: "cuda:3"):
        torch.save(WEIGHTS, tmp_path / "saved.pt")
    assert b"cuda:3" in (tmp_path / "saved.pt").read_bytes()
    assert_loads(tmp_path, "saved.pt")


def test_the_format_of_torch_1_5(tmp_path):
    torch.save(WEIGHTS, tmp_path / "saved.pt", _use_new_zipfile_serialization=False)
    assert_loads(tmp_path, "saved.pt")


@pytest.mark.parametrize(
    ("model", "prefix"),
    [
        ("nn.Sequential(nn.Linear(2, 1))", "module.0._orig_mod."),
        ("nn.Sequential(nn.DataParallel(nn.Linear(2, 1)))", "0."),
        ("nn.ModuleDict({'module': nn.Linear(2, 1)})", "module.module."),
    ],
)
def test_wrappers_around_any_part(tmp_path, model, prefix):
    torch.save(prefixed(prefix), tmp_path / "saved.pt")
    module = load(
        tmp_path, f"\ndef Model(): return {model}", weights=["saved.pt"], methods=["eval"]
    )
    assert [each.tolist() for each in module.module.parameters()] == [[[1.5, -2.0]], [0.25]]


def test_an_ambiguous_mapping_is_refused(tmp_path):
    torch.save(prefixed("module.") | prefixed("_orig_mod."), tmp_path / "saved.pt")
    assert "lacks:\n  bias\n  weight" in refusal(tmp_path, MODEL, weights=["saved.pt"])


def test_renaming_takes_whole_parts_in_order(tmp_path):
    torch.save({"net.gamma": WEIGHTS["weight"], "net.bias": WEIGHTS["bias"]}, tmp_path / "saved.pt")
    assert_loads(tmp_path, "saved.pt", rename_keys={"net.gamma": "net.weight", "net": ""})
    for renames, message in [
        ({"gam": "weight"}, "no key of the checkpoint has the part 'gam'"),
        ({"gamma": "bias"}, "gives one name to:\n  net.gamma and net.bias"),
    ]:
        assert message in refusal(tmp_path, MODEL, weights=["saved.pt"], rename_keys=renames)


@pytest.mark.parametrize(
    "head", [{}, {"head.weight": torch.ones(9, 9)}, {"head.old": torch.ones(1)}]
)
def test_ignored_keys_must_be_unused(tmp_path, head):
    source = """
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(2, 1)
                self.head = nn.Linear(1, 1)
            def classify(self, x): return self.head(self(x))
        def get_inputs(): return torch.randn(2)
    """
    torch.save(WEIGHTS | head, tmp_path / "saved.pt")
    given = {"weights": ["saved.pt"], "ignore_keys": ["head.*", "bias"]}
    torch.testing.assert_close(captured(tmp_path, source, **given).tensors, WEIGHTS)
    assert "random values to head.weight" in refusal(
        tmp_path, source, methods=["classify"], **given
    )
    assert "'haed.*' matches no key" in refusal(
        tmp_path, source, **given | {"ignore_keys": ["haed.*"]}
    )


def test_allow_narrowing_rounds_but_never_overflows_or_casts_integers(tmp_path):
    given = {"weights": ["saved.pt"], "allow_narrowing": True}
    torch.save({key: value.double() for key, value in WEIGHTS.items()}, tmp_path / "saved.pt")
    assert "set `allow_narrowing`" in refusal(tmp_path, MODEL, weights=["saved.pt"])
    assert_loads(tmp_path, "saved.pt", allow_narrowing=True)
    torch.save(WEIGHTS | {"bias": torch.tensor([1e300], dtype=float)}, tmp_path / "saved.pt")
    assert "too large for the model's dtype:\n  bias" in refusal(tmp_path, MODEL, **given)
    saved = torch.nn.BatchNorm1d(2).state_dict() | {"num_batches_tracked": torch.tensor(1.0)}
    torch.save(saved, tmp_path / "saved.pt")
    assert "never cast" in refusal(tmp_path, "\ndef Model(): return nn.BatchNorm1d(2)", **given)


def test_shards(tmp_path):
    shards = {key: f"{key}.safetensors" for key in WEIGHTS}
    for key, name in shards.items():
        safetensors.torch.save_file({key: WEIGHTS[key]}, tmp_path / name)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": shards}))
    assert_loads(tmp_path, "index.json", *shards.values())
    assert "bias.safetensors" in refusal(tmp_path, MODEL, weights=["index.json", shards["weight"]])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ({"weight": WEIGHTS["weight"]}, "lacks:\n  bias"),
        (WEIGHTS | {"head": torch.ones(1)}, "keys that the model lacks:\n  head"),
        (WEIGHTS | {"bias": torch.ones(3)}, "bias: [3], model [1]"),
        (WEIGHTS | {"bias": torch.ones(1).double()}, "bias: float64, model float32"),
        (WEIGHTS | {"bias": torch.ones(1).long()}, "bias: int64, model float32"),
        ({"model": WEIGHTS, "state_dict": WEIGHTS}, "just one of"),
        ({"weight": pathlib.PurePosixPath("an object")}, "would run code"),
    ],
)
def test_checkpoints_that_do_not_fit(tmp_path, content, expected):
    torch.save(content, tmp_path / "saved.pt")
    assert expected in refusal(tmp_path, MODEL, weights=["saved.pt"])


@pytest.mark.parametrize("name", ["saved.pt", "saved.safetensors"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [(b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"), (b"", "saved.")],
)
def test_files_that_are_not_checkpoints(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert expected in refusal(tmp_path, MODEL, weights=[name])


def test_tied_weights_need_one_value(tmp_path):
    source = """
        def Model():
            model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
            model[1].weight = model[0].weight
            return model
    """
    torch.save({"0.weight": torch.tensor([[3.0]])}, tmp_path / "one.pt")
    assert load(tmp_path, source, weights=["one.pt"]).module(torch.ones(1)).item() == 9
    torch.save({"0.weight": torch.ones(1, 1), "1.weight": torch.zeros(1, 1)}, tmp_path / "two.pt")
    assert "0.weight and 1.weight" in refusal(tmp_path, source, weights=["two.pt"])


def test_eval_sees_the_checkpoint(tmp_path):
    source = """
        class Model(nn.Linear):
            def __init__(self): super().__init__(2, 1)
            def train(self, mode): self.cached = self.bias.detach() * 4
    """
    torch.save(WEIGHTS, tmp_path / "saved.pt")
    assert load(tmp_path, source, weights=["saved.pt"]).module.cached == 1


def test_a_saved_copy_of_a_computed_buffer_must_equal_it(tmp_path):
    source = """
        def Model():
            layer = nn.Linear(2, 1)
            layer.register_buffer("positions", torch.arange(3), persistent=False)
            return layer
        def get_inputs(): return torch.randn(2)
    """
    torch.save(WEIGHTS | {"positions": torch.arange(3)}, tmp_path / "same.pt")
    assert load(tmp_path, source, weights=["same.pt"]).module.bias.item() == 0.25
    torch.save(WEIGHTS | {"positions": torch.arange(1, 4)}, tmp_path / "other.pt")
    assert "model lacks:\n  positions" in refusal(tmp_path, source, weights=["other.pt"])


def test_ignored_keys_that_are_not_random_must_be_unused_too(tmp_path):
    source = MODEL.replace("nn.Linear(2, 1)", "nn.Sequential(nn.Linear(2, 1), nn.LayerNorm(1))")
    torch.save(prefixed("0."), tmp_path / "saved.pt")
    message = refusal(tmp_path, source, weights=["saved.pt"], ignore_keys=["1.*"])
    assert "`ignore_keys` covers 1.weight, 1.bias, which the model uses" in message


def test_hooks_see_the_saved_version_and_extra_state(tmp_path):
    source = """
        class Model(nn.Linear):
            _version = 2
            def __init__(self): super().__init__(2, 1); self.unit = None
            def get_extra_state(self): return {"unit": "m"}
            def set_extra_state(self, state): self.unit = state["unit"]
            def _load_from_state_dict(self, saved, prefix, notes, *rest):
                assert notes["version"] == 2
                super()._load_from_state_dict(saved, prefix, notes, *rest)
    """
    wrapped = torch.nn.DataParallel(load(tmp_path, source).module)
    torch.save(wrapped.state_dict(), tmp_path / "saved.pt")
    assert load(tmp_path, source, weights=["saved.pt"]).module.unit == "m"


@pytest.mark.parametrize("wrap", ["nn.utils.weight_norm", "nn.utils.parametrizations.weight_norm"])
def test_weight_norm_loads_and_its_dtype_is_checked_after_the_hooks(tmp_path, wrap):
    source = MODEL.replace("nn.Linear(2, 1)", f"{wrap}(nn.Linear(2, 1))")
    saved = {
        "weight_g": torch.tensor([[5.0]]),
        "weight_v": WEIGHTS["weight"],
        "bias": torch.ones(1),
    }
    torch.save(saved, tmp_path / "saved.pt")
    model = captured(tmp_path, source, weights=["saved.pt"])
    assert model.graph.methods["forward"](model.tensors, [torch.tensor([1.0, 0])])[1] == [4]
    torch.save(saved | {"weight_g": saved["weight_g"].double()}, tmp_path / "saved.pt")
    assert "would be rounded" in refusal(tmp_path, source, weights=["saved.pt"])
