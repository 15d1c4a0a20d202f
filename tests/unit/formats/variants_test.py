"""Tests an artifact that has code for several CPU levels over one file of weights."""

import dataclasses
import functools
import shutil
from pathlib import Path

import pytest
import torch
from scratch_artifacts import run_cases

import torch_artifacts
from torch_artifacts.manifest import File, Manifest
from torch_artifacts.testing.cases import CaseFile
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import load_every_level, on_every_level, replay_on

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


def test_a_level_that_cannot_run_is_refused(path):
    for cpu, message in [
        ("future", "cannot run future: it lacks new"),
        ("x86-64-v4", "has code for future, x86-64, x86-64-v2, not 'x86-64-v4'"),
    ]:
        with pytest.raises(torch_artifacts.LoadError, match=message):
            torch_artifacts.load(path, cpu=cpu)


@pytest.mark.parametrize("name", ["levels_aoti", "levels_tvm"])
def test_the_rules_build_code_for_each_level_over_one_copy_of_the_weights(name):
    levels = load_every_level(HERE / f"{name}.manifest.json")
    assert [each.cpu_level for each in levels] == ["x86-64-v3", "x86-64-v2"]
    x = torch.randn(2, 16)
    torch.testing.assert_close(levels[0](x), levels[1](x))
    assert [file.role for file in levels[0].manifest.files].count("weights") <= 1


def test_both_test_runners_notice_a_wrong_level_that_loading_would_not_pick(path):
    cases, manifest = HERE / "other_variants.cases.safetensors", path.with_suffix(".manifest.json")
    printed = run_cases("tvm", manifest, cases, path.parent)
    assert "With the code for x86-64:" in printed and "x86-64-v2:" not in printed
    check = functools.partial(replay_on, CaseFile.read(cases).cases[0], Tolerances("float32"))
    (failure,) = on_every_level(load_every_level(path), check)
    assert failure.startswith("with the code for x86-64, case")
