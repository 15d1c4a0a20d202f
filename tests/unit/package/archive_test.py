"""Tests the contents of the archives, and that PyTorch loads them without the model's source."""

import math
import re
import runpy
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy
import pytest
import torch
import torch.package

import torch_artifacts

FLAT, PRESERVED = "tests/unit/package/flat.pt", "tests/unit/package/preserved.pt"
PRIVATE_NAMES = re.compile(rb"hidden|secret|tests.unit.package", re.IGNORECASE)


def stock_load(path):
    importer = torch.package.PackageImporter(path)
    model = importer.load_pickle("model", "model.pkl")
    args, kwargs = importer.load_pickle("model", "example_inputs.pkl")["forward"]
    return model, lambda: model(*args, **kwargs)


def test_no_name_remains_in_a_flattened_archive():
    with zipfile.ZipFile(FLAT) as archive:
        content = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
    assert b"class Model" in content and not PRIVATE_NAMES.findall(content)


def test_stock_loader_runs_both_on_their_examples():
    (_, flat), (_, preserved) = stock_load(FLAT), stock_load(PRESERVED)
    for calls in 8, 9, 10:
        result = flat()
        assert result[2] == calls
        torch.testing.assert_close(result, tuple(preserved().values()))


def test_preserved_archive_has_the_real_classes():
    model, _ = stock_load(PRESERVED)
    assert type(model).__name__ == "HiddenRanker"
    assert type(model.hidden_gate).__module__.endswith("tests.unit.package.secret_layers")


@pytest.mark.parametrize("path", [FLAT, PRESERVED])
def test_instances_have_their_own_state(path):
    model, query = torch_artifacts.load(path), types.SimpleNamespace(hidden_field=torch.ones(1, 4))
    assert [model(query)["hidden_calls"] for _ in range(2)] == [8, 9]
    assert model.new_instance()(query)["hidden_calls"] == 8


@pytest.mark.parametrize(
    ("path", "first_output"),
    [
        ("tests/unit/package/flat_repro.py", "[2, 4]"),
        ("tests/unit/package/awkward_repro.py", "[3, 3]"),
        ("models/pretrained/resnet18_package_repro.py", "[2, 1000]"),
    ],
)
def test_repro_runs_alone(path, first_output):
    env = {"PYTHONPATH": ":".join(str(Path(x.__file__).parents[1]) for x in (numpy, torch))}
    lines = subprocess.check_output([sys.executable, path], env=env, text=True).splitlines()
    assert lines[0].startswith(f"forward torch.float32 {first_output}")
    assert all(math.isfinite(float(line.split()[-1])) for line in lines)


def test_repro_is_seeded_and_reveals_no_names_or_weights():
    path = Path("tests/unit/package/flat_repro.py")
    assert not PRIVATE_NAMES.findall(path.read_bytes())
    make_model = runpy.run_path(str(path))["make_model"]
    assert make_model().w0.equal(make_model().w0)
    assert not make_model().w0.equal(stock_load(FLAT)[0].w0)
