"""Tests an artifact that has code for several CPU levels over one file of weights."""

import dataclasses
import shutil
from pathlib import Path

import pytest
import torch
from scratch_artifacts import run_cases

import torch_artifacts
from torch_artifacts.manifest import File, Manifest

HERE = Path("tests/unit/formats")


@pytest.fixture
def path(tmp_path):
    """Joins two artifacts into one, and adds a level that no CPU has."""
    baseline, faster = (Manifest.read(HERE / f"{x}.manifest.json") for x in ("baseline", "faster"))
    assert baseline.file("weights").sha256 == faster.file("weights").sha256
    for file in baseline.files:
        shutil.copyfile(HERE / file.name, tmp_path / file.name)
    (tmp_path / "levels").mkdir()
    shutil.copyfile(HERE / "faster.so", tmp_path / "levels/v2.so")
    (tmp_path / "levels/future.so").write_text("This is never loaded.")
    names = {"x86-64-v2": "levels/v2.so", "future": "levels/future.so"}
    files = [File.of(tmp_path, name, "code", cpu) for cpu, name in names.items()]
    features = faster.target.cpu_features
    variants = {"x86-64-v2": features, "future": [*features, "new"]}
    target = dataclasses.replace(baseline.target, variants=variants)
    joined = dataclasses.replace(baseline, target=target, files=(*files, *baseline.files))
    joined.write(tmp_path / "baseline.manifest.json")
    return tmp_path / "baseline.so"


def test_loading_picks_the_best_level_that_the_cpu_has_unless_told(path):
    best, forced = torch_artifacts.load(path), torch_artifacts.load(path, cpu="x86-64")
    assert (best.cpu_level, forced.cpu_level) == ("x86-64-v2", "x86-64")
    x = torch.randn(2, 16)
    torch.testing.assert_close(best(x), forced(x) + 1)


def test_cc_picks_the_same_level(path):
    cases = HERE / "other_variants.cases.safetensors"
    assert not run_cases("tvm", path.with_suffix(".manifest.json"), cases, path.parent)


def test_a_level_that_cannot_run_is_refused(path):
    for cpu, message in [
        ("future", "cannot run future: it lacks new"),
        ("x86-64-v4", "has code for future, x86-64, x86-64-v2, not 'x86-64-v4'"),
    ]:
        with pytest.raises(torch_artifacts.LoadError, match=message):
            torch_artifacts.load(path, cpu=cpu)
