"""Runs the GPU kit outside the checkout, with CPU artifacts so that it needs no GPU."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
import torch
from scratch_artifacts import compiler


@pytest.fixture
def kit(tmp_path):
    shutil.unpack_archive("tools/gpu_kit/sample_for_cpu.tar.xz", tmp_path, filter="tar")
    return tmp_path / "gpu_kit"


def run(kit, *arguments):
    """Runs the kit with only torch and a compiler, and returns each check's result and details."""
    wheels = ":".join(str(Path(x.__file__).absolute().parents[1]) for x in (numpy, torch))
    env = {"CXX": compiler(), "PATH": os.defpath, "PYTHON": sys.executable, "PYTHONPATH": wheels}
    result = subprocess.run([kit / "run", *arguments], cwd=kit.parent, env=env, check=False)
    rows = re.findall(
        r"(?m)^\| (.*?) \| (\w+) \| (.*) \|$", (kit.parent / "results/results.md").read_text()
    )
    assert result.returncode == any(outcome == "failed" for _, outcome, _ in rows)
    return {check: (outcome, details) for check, outcome, details in rows[1:]}


def test_one_failure_stops_no_other_check(kit):
    (library,) = kit.glob("operators/*/model.so")
    library.write_bytes(b"")
    rows = run(kit, "--only", "^(tvm|tensorrt|host)")
    for language in ("C++", "Python"):
        assert rows[f"tvm: transformer from {language}"] == ("passed", "")
        outcome, reason = rows[f"tvm: operators layer_norm_far_from_zero from {language}"]
        assert outcome == "failed" and "model.so has 0 bytes" in reason
    assert rows["tensorrt"] == ("skipped", "this kit is for the CPU")
    assert torch.__version__ in rows["host"][1]


def test_it_stops_at_the_deadline(kit):
    rows = run(kit, "--seconds", "1")
    assert rows["aoti_cuda: transformer builds"][1] == "it was still running when the time was up"
    assert rows["aoti_cuda: transformer from Python"][0] == "skipped"
