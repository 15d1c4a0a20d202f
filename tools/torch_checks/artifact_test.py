"""py_artifact_test: checks that an artifact's outputs match those of eager PyTorch."""

import functools
from pathlib import Path

import pytest

from torch_artifacts import Artifact
from torch_artifacts.testing.cases import Case
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import load_every_level, on_every_level, replay_on
from torch_checks import suite


@pytest.fixture(scope="module")
def levels() -> list[Artifact]:
    return load_every_level(Path(suite.SETTINGS["manifest"]))


@pytest.fixture(scope="module")
def tolerances(levels: list[Artifact]) -> Tolerances:
    manifest = levels[0].manifest
    given = Tolerances(
        manifest.precision,
        **suite.SETTINGS["tolerances"],
        quantize=manifest.quantize,
    )
    if problem := given.problem_with(manifest.signature):
        pytest.fail(problem, pytrace=False)
    return given


def test_references_are_current() -> None:
    suite.require_usable_cases()


@pytest.mark.parametrize("case", suite.case_parameters())
def test_case(case: Case, levels: list[Artifact], tolerances: Tolerances) -> None:
    suite.check(case, on_every_level(levels, functools.partial(replay_on, case, tolerances)))


if "model" in suite.SETTINGS:  # The rule brings the model's code only if it names a `metric`.

    def test_metric(levels: list[Artifact], capsys: pytest.CaptureFixture[str]) -> None:
        from torch_exporter.model.metric import Metric
        from torch_exporter.model.spec import ModelSpec
        from torch_exporter.model.user_model import UserModel

        model = UserModel(ModelSpec.read(Path(suite.SETTINGS["model"])), Path.cwd().parent)
        metric = Metric(model, has_state=bool(levels[0].manifest.signature.state))

        def check(artifact: Artifact) -> list[str]:
            score = metric.of_artifact(artifact)
            if score is None:
                pytest.skip(
                    f"the artifact is narrower than its model, and than {metric.name} needs"
                )
            with capsys.disabled():
                print(f"\n{metric.describe(score)}")
            return [metric.describe(score)] if metric.is_too_low(score) else []

        if failures := on_every_level(levels, check):
            advice = "For int8, the artifact's `.debug` target ranks the layers for `keep_float`."
            pytest.fail("\n".join([*failures, advice]), pytrace=False)
