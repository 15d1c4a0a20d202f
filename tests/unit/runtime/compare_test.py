"""Tests the comparison of outputs with references. compare_test.cc runs the same table."""

import json
from pathlib import Path

import pytest
import torch

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch

TABLE = json.loads(Path("tests/unit/runtime/comparisons.json").read_text())


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row["name"])
def test_table(row):
    got, want = (
        torch.tensor(row[key]) if "dtype" in row else torch.tensor(list(map(float, row[key])))
        for key in ("got", "want")
    )
    tolerances = Tolerances(
        "float32", row.get("rtol"), row.get("atol"), row.get("min_cosine"), row.get("quantize")
    )
    expected = Expected("output", list(want.shape), want, None, row.get("rounding_error", 0))
    problem = mismatch(got, expected, tolerances)
    assert row["problem"] in problem if row["problem"] else problem is None


def test_dtypes_must_match():
    problem = mismatch(
        torch.ones(1).double(), Expected.of("y", torch.ones(1)), Tolerances("float32")
    )
    assert problem == "dtype is float64, expected float32"


def test_samples_report_their_place_in_the_whole():
    want = torch.ones(100, 100)
    got = want.clone()
    got[99, 99] = 2
    assert "at [99, 99]" in mismatch(
        got, Expected.of("y", want, max_elements=10), Tolerances("float32")
    )


def test_tolerances_by_output():
    tolerances = Tolerances("float32", atol={"loose": 1})
    got, want = torch.tensor([1.5]), torch.tensor([1.0])
    assert not mismatch(got, Expected.of("loose", want), tolerances)
    assert mismatch(got, Expected.of("other", want), tolerances)
