"""py_artifact_test: checks that an artifact's outputs match those of eager PyTorch."""

import pytest

import torch_artifacts
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay
from torch_checks import suite


@pytest.fixture(scope="module")
def artifact() -> torch_artifacts.Artifact:
    return torch_artifacts.load(suite.SETTINGS["manifest"])


@pytest.fixture(scope="module")
def tolerances(artifact: torch_artifacts.Artifact) -> Tolerances:
    given = Tolerances(
        artifact.manifest.precision,
        **suite.SETTINGS["tolerances"],
        is_quantized=bool(artifact.manifest.quantize),
    )
    if problem := given.problem_with(artifact.manifest.signature):
        pytest.fail(problem, pytrace=False)
    return given


def test_references_are_current() -> None:
    suite.require_usable_cases()


@pytest.mark.parametrize("case", suite.case_parameters())
def test_case(case: Case, artifact: torch_artifacts.Artifact, tolerances: Tolerances) -> None:
    artifact.reset()
    suite.check(case, replay(case, artifact.manifest.signature, flat_caller(artifact), tolerances))
