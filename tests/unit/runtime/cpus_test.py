"""Tests reading the CPU quota. cpus_test.cc reads the same cases."""

import json
from pathlib import Path

import pytest

from torch_artifacts import cpus

CASES = json.loads(Path("tests/unit/runtime/cgroups.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_quotas(case, tmp_path):
    for name, text in case["files"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cpus.quotas(tmp_path)) == case["quotas"]
