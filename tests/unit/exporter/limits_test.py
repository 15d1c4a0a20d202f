"""Tests the limits on the depth of a pytree and on the size of a case file."""

import json

import pytest
from scratch_models import load, refusal, with_forward

from torch_artifacts import limits
from torch_artifacts.testing.cases import CaseFile, CasesError
from torch_exporter.capture.capture import capture
from torch_exporter.errors import ExportError
from torch_exporter.references import files, samples


def nested(depth):
    return f"{'[' * depth}x{']' * depth}"


def test_the_deepest_pytree_fits_a_manifest(tmp_path):
    signature = capture(
        load(tmp_path, with_forward(f"return {nested(limits.PYTREE_DEPTH)}"))
    ).signature
    content = {"signature": signature.to_json()}
    assert limits.parse_json(json.dumps(content))["signature"]["methods"]


@pytest.mark.parametrize("body", [f"return {nested(33)}", "y = [x]; y.append(y); return y"])
def test_a_deeper_pytree_is_refused(tmp_path, body):
    assert "'output' is nested more than 32 levels" in refusal(tmp_path, with_forward(body))


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ("iter(lambda: ('forward', torch.ones(3, 4)), None)", "limit of 20,000 calls"),
        ("[('forward', torch.ones(1).expand(2**40))]", "limit of 4 GiB"),
    ],
)
def test_endless_cases_are_refused_before_they_fill_memory(tmp_path, calls, message):
    source = f"""{with_forward("return x + 1")}
        def get_cases(): yield "large", {calls}
        def get_data(): yield from ([call] for call in {calls})
    """
    model = load(tmp_path, source, cases="get_cases", calibration="get_data")
    signature = capture(model).signature
    with pytest.raises(ExportError, match=f"`cases` would pass the {message}"):
        files.reference_cases(model, signature)
    with pytest.raises(ExportError, match=f"`calibration` would pass the {message}"):
        samples.calibration(model, signature)


def test_a_typical_size_past_the_limit_is_refused(tmp_path):
    source = with_forward("return x + 1", "torch.empty(n)", sizes="n")
    model = load(tmp_path, source, dims={"n": (1, 2**31, 2**31)})
    with pytest.raises(ExportError, match="lower the typical sizes"):
        files.reference_cases(model, capture(model).signature)


def test_a_file_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(limits.CASE_FILE_BYTES + 1)
    with pytest.raises(CasesError, match="larger than the limit of 4096 MiB"):
        CaseFile.read(tmp_path / "sparse")
