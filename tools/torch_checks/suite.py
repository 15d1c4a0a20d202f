"""The settings, cases and failure messages that the model's and the artifact's tests share."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from torch_artifacts.testing.cases import Case, CaseFile

SETTINGS: dict[str, Any] = json.loads(Path(os.environ["TORCH_CHECK_SETTINGS"]).read_bytes())
sys.path += [str(Path.cwd().parent / root) for root in SETTINGS.get("imports", ())]
_FILE = CaseFile.read(Path(SETTINGS["cases"]))
_ADVICE = (
    "If the model or its weights changed on purpose, write the references again:\n"
    f"  {SETTINGS['update_command']}"
)


def case_parameters(prefix: str = "") -> list[Any]:
    """Returns a pytest parameter for each case whose name has the prefix, even a skipped one."""
    return [
        *(pytest.param(case, id=case.name) for case in _FILE.cases if case.name.startswith(prefix)),
        *(
            pytest.param(None, id=name, marks=pytest.mark.skip(reason=f"{name}: {reason}"))
            for name, reason in _FILE.skipped.items()
            if name.startswith(prefix)
        ),
    ]


def require_usable_cases() -> None:
    if _FILE.problems or not _FILE.cases:
        pytest.fail(
            "\n".join([*(_FILE.problems or ["there are no cases"]), _ADVICE]), pytrace=False
        )


def check(case: Case, failures: Sequence[str]) -> None:
    """Fails the test if replaying the case gave failures, and says what to do about them."""
    if failures:
        advice = _ADVICE if case.stored else "The artifact disagrees with this build's eager model."
        pytest.fail("\n".join([*failures, advice]), pytrace=False)
