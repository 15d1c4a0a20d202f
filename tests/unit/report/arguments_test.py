"""Arguments and attributes that a report refuses before it measures anything."""

import os
from unittest import mock

import pytest

from torch_report import cli


def exit_status(target, folder, *arguments):
    """Runs the report in this process, so that all tests share one import of torch."""
    with mock.patch.dict(os.environ, BUILD_WORKING_DIRECTORY=str(folder)):
        try:
            return cli.main([f"tests/unit/report/{target}.settings.json", *arguments])
        except SystemExit as error:
            return error.code


@pytest.mark.parametrize(
    ("argument", "status", "message"),
    [
        ("--size=batch=5", 1, "'batch' must be from 1 to 4, got 5"),
        ("--size=tokens=2", 1, "the model has no dim 'tokens' that varies; it has batch"),
        ("--size=batch=1,batch=2", 2, "give each dim once"),
        ("--method=encode", 1, "the model has no 'encode'"),
        ("--rounds=0", 2, "invalid positive_number"),
    ],
)
def test_bad_arguments(tmp_path, capsys, argument, status, message):
    assert exit_status("wrong", tmp_path, argument) == status
    errors = capsys.readouterr().err
    assert message in errors and "Traceback" not in errors and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("misspelt", "a tolerance names the output 'outptu', but the outputs are output"),
        (
            "unwritten",
            "does not exist yet\nTo write the references: bazel run //tests/unit/report:unw",
        ),
    ],
)
def test_what_would_give_a_wrong_verdict_is_refused(tmp_path, capsys, target, message):
    assert exit_status(target, tmp_path) == 1
    assert message in capsys.readouterr().err
