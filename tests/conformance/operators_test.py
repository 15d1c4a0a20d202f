"""A seeded sample of the sweep. `--test_env=SEED=1` draws other operators and other samples."""

import os
import random

import backend
import pytest
import verdicts
from operator_samples import OPERATORS

SEED = int(os.environ.get("SEED", "0"))
DRAWN = random.Random(f"{backend.NAME} {SEED}").sample(
    sorted(OPERATORS), int(os.environ["OPERATORS"])
)


@pytest.fixture(scope="module", autouse=True)
def warm():
    verdicts.warm_up()


@pytest.mark.parametrize("operator", DRAWN)
def test_an_operator_is_right_or_refused(operator):
    assert not [str(each) for each in verdicts.of(operator, SEED) if each.is_fault]


def test_an_ordinary_operator_is_not_refused():
    found = verdicts.of("mul", SEED)
    assert {each.outcome for each in found} == {verdicts.RIGHT}
    assert {each.dtype for each in found} == {"float32", "float16", "int64", "bool"}
