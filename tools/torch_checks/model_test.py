"""A torch_model's `.test`: checks that eager PyTorch still matches the stored references."""

from torch_exporter import numerics

numerics.pin()

# ruff: noqa: E402 - torch reads the pinned settings when it is imported
import json
from pathlib import Path

import pytest

from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import replay
from torch_checks import suite
from torch_exporter.capture.files import read_signature
from torch_exporter.model.eager import Eager
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel

SIGNATURE = read_signature(Path(suite.SETTINGS["signature"]))


@pytest.fixture(scope="module")
def eager() -> Eager:
    runfiles = Path.cwd().parent
    return Eager(UserModel(ModelSpec.read(Path(suite.SETTINGS["model"])), runfiles), SIGNATURE)


def test_references_are_current() -> None:
    suite.require_usable_cases()


@pytest.mark.parametrize("case", suite.case_parameters("stored/"))
def test_case(case: Case, eager: Eager) -> None:
    precision = json.loads(Path(suite.SETTINGS["precision"]).read_bytes())["precision"]
    eager.reset()
    suite.check(case, replay(case, SIGNATURE, eager, Tolerances(precision), layouts=False))
