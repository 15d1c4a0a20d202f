"""triton_test: checks that each model in Triton gives the outputs of eager PyTorch."""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature
from torch_artifacts.testing.cases import Case, CaseFile
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import replay
from torch_checks import triton_server

_SETTINGS = json.loads(Path(os.environ["TORCH_CHECK_SETTINGS"]).read_bytes())
_CASES = {name: CaseFile.read(Path(x["cases"])) for name, x in _SETTINGS["models"].items()}


@pytest.fixture(scope="module")
def addresses() -> Iterator[dict[str, str]]:
    with triton_server.running(_SETTINGS["server"]) as found:
        yield found


@pytest.mark.parametrize("model", _CASES)
def test_references_are_current(model: str) -> None:
    if problems := _CASES[model].problems or ["there are no cases"] * (not _CASES[model].cases):
        advice = "Run the model's `.update` target if it changed on purpose."
        pytest.fail("\n".join([*problems, advice]), pytrace=False)


@pytest.mark.parametrize("protocol", triton_server.PROTOCOLS)
@pytest.mark.parametrize(
    ("model", "case"),
    [pytest.param(x, y, id=f"{x}/{y.name}") for x, file in _CASES.items() for y in file.cases],
)
def test_case(addresses: dict[str, str], protocol: str, model: str, case: Case) -> None:
    manifest = Manifest.read(Path(_SETTINGS["models"][model]["manifest"]))
    client = triton_server.Client(addresses, protocol, model, manifest.signature)
    numbers = itertools.count(1)

    def call(method: MethodSignature, inputs: Sequence[Any]) -> list[Any]:
        return client(method, inputs, is_last=next(numbers) == len(case.calls))

    limits = Tolerances(manifest.precision, **_SETTINGS["tolerances"], quantize=manifest.quantize)
    # Triton's tensors are all row-major.
    if failures := replay(case, manifest.signature, call, limits, layouts=False):
        pytest.fail("\n".join(failures), pytrace=False)
