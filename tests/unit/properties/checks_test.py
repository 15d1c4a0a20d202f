"""The checks behind py_artifact_test and cc_artifact_test fail when they should."""

import contextlib
import dataclasses
import io
import os
import runpy
import sys
from unittest import mock

import pytest
from scratch_artifacts import run_cases
from scratch_models import with_forward
from scratch_modules import build

from torch_artifacts.testing.cases import Call, Case, CaseFile
from torch_exporter.references import files

RIGHT, INPUTS = "return x + 1, x * 2", "torch.randn(30, 40)"
ONE_PLACE = "(torch.arange(1200).view(30, 40) == 777)"


def built(folder, body):
    return build(folder, with_forward(body, INPUTS))


def python_check(settings):
    """Returns what py_artifact_test prints, if it fails. It runs here, to spare the imports."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "torch_checks"]:
        del sys.modules[name]  # They read their settings on import.
    arguments = ["torch_checks", "--capture=no", "--pyargs", "torch_checks.artifact_test"]
    with (
        mock.patch.dict(os.environ, {"TORCH_CHECK_SETTINGS": str(settings)}, clear=True),
        mock.patch.object(sys, "argv", arguments),
        contextlib.redirect_stdout(io.StringIO()) as printed,
        pytest.raises(SystemExit) as ending,
    ):
        runpy.run_module("torch_checks")
    return printed.getvalue() if ending.value.code else ""


def verdicts(artifact, file):
    """Returns what the Python check and the C++ check print. One that passes gives nothing."""
    file.write(cases := artifact.folder / "cases")
    from_cc = run_cases("tvm", artifact.path.with_suffix(".manifest.json"), cases, artifact.folder)
    return [python_check(artifact.folder / "settings.json"), from_cc]


def assert_both_say(message, artifact, file):
    for said in verdicts(artifact, file):
        assert message in said


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return built(tmp_path_factory.mktemp("right"), RIGHT)


def test_the_right_artifact_passes(right):
    assert verdicts(right, right.cases()) == ["", ""]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            f"return x + 1 + {ONE_PLACE} / 500, x * 2",
            "1 of 1200 elements differ; the worst, at [19",
        ),
        ("return x * 2, x + 1", "output 'output.0': 1200 of 1200 elements differ"),
        (f"return x + 1, (x * 2).masked_fill({ONE_PLACE}, torch.nan)", "at [19, 17], is nan"),
        ("return (x + 1).view(40, 30), x * 2", "shape is [40, 30], expected [30, 40]"),
        ("return (x + 1).double(), x * 2", "dtype is float64, expected float32"),
        (f"{RIGHT}, x", "it has the outputs (output.0, output.1), but the artifact"),
    ],
    ids=["one element", "swapped", "nan", "shape", "dtype", "one output more"],
)
def test_a_wrong_artifact_fails(right, tmp_path, body, message):
    assert_both_say(message, built(tmp_path, body), right.cases())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return x + 1.01, x * 2", "case 'stored/forward/smallest', call 1"),
        ("return {'sum': x + 1}", "is stale: it has the outputs"),
    ],
)
def test_stale_references_fail(right, tmp_path, body, message):
    changed = built(tmp_path, body)
    files.reference_cases(right.model, right.manifest.signature).write(tmp_path / "references")
    signature = changed.manifest.signature
    file = files.cases_for_tests(changed.model, signature, signature, tmp_path / "references")
    for said in verdicts(changed, file):
        assert message in said and "write the references again" in said


def test_cases_that_check_nothing_fail(right):
    (call,) = right.cases().cases[0].calls
    truncated = [dataclasses.replace(each, values=each.values[:0]) for each in call.outputs]
    for cases, message in [
        ([], "there are no cases"),
        ([Case("empty", [])], "'empty' has no call"),
        ([Case("blind", [Call("forward", call.inputs, [])])], "it has the outputs ()"),
        ([Case("short", [Call("forward", call.inputs, truncated)])], "do not fit its shape"),
    ]:
        assert_both_say(message, right, CaseFile(cases, skipped={"other": "a reason"}))
