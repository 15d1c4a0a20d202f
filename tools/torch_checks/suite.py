"""What the model's test and the artifact's test share. The rule's settings come as JSON."""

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
FILE = CaseFile.read(Path(SETTINGS["cases"]))
_UPDATE = (
    "If the model or its weights changed on purpose, write the references again:\n"
    f"  {SETTINGS['update_command']}"
)


def case_parameters(prefix: str = "") -> list[Any]:
    """A skipped case is listed too, with its reason."""
    return [
        *(pytest.param(case, id=case.name) for case in FILE.cases if case.name.startswith(prefix)),
        *(
            pytest.param(None, id=name, marks=pytest.mark.skip(reason=f"{name}: {reason}"))
            for name, reason in FILE.skipped.items()
            if name.startswith(prefix)
        ),
    ]


def require_usable_cases() -> None:
    if FILE.problems or not FILE.cases:
        pytest.fail("\n".join([*(FILE.problems or ["there are no cases"]), _UPDATE]), pytrace=False)


def report(case: Case, failures: Sequence[str]) -> None:
    if failures:
        advice = _UPDATE if case.stored else "The artifact disagrees with this build's eager model."
        pytest.fail("\n".join([*failures, advice]), pytrace=False)
