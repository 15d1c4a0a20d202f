import json
import pathlib

import pytest
import safetensors.torch
import torch
from scratch_models import load, refusal

MODEL = """
    def Model(): return nn.Linear(2, 1)
    def get_inputs(): return torch.randn(2)
"""
WEIGHTS = {"weight": torch.tensor([[1.5, -2.0]]), "bias": torch.tensor([0.25])}


def prefixed(prefix):
    return {prefix + key: value for key, value in WEIGHTS.items()}


def assert_loads(folder, *files):
    assert load(folder, MODEL, weights=files).module(torch.tensor([2.0, 1.0])).item() == 1.25


@pytest.mark.parametrize(
    "content",
    [
        WEIGHTS,
        {"state_dict": WEIGHTS, "optimizer": {"step": 3}},
        {"model": prefixed("module."), "epoch": 1},
        prefixed("_orig_mod.module."),
        {key: value.half() for key, value in WEIGHTS.items()},
    ],
)
def test_checkpoints_as_people_save_them(tmp_path, content):
    torch.save(content, tmp_path / "saved.pt")
    assert_loads(tmp_path, "saved.pt")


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
def test_files_that_are_no_checkpoint(tmp_path, name, content, expected):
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
