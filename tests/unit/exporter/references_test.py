"""Tests which cases are stored and computed, and how stale references are reported."""

import pytest
import torch
from scratch_models import load, with_forward

from torch_exporter.capture.capture import capture
from torch_exporter.capture.narrowing import narrow
from torch_exporter.references import files

BATCH = {"batch": (1, 4, 64)}
DOUBLE = with_forward("return x * 2", "torch.randn(batch, 4)", sizes="batch")
LARGE = with_forward("return x * 2", "torch.randn(batch, 40000)", sizes="batch")


def store(folder, source, dims=BATCH):
    model = load(folder, source, dims=dims)
    stored = files.reference_cases(model, capture(model).signature)
    stored.write(folder / "references.safetensors")
    return stored


def for_tests(folder, source, dims=BATCH, narrowed=None):
    model = load(folder, source, dims=dims)
    signature = capture(model).signature
    narrower = narrow(signature, narrowed or {}, [])
    return files.cases_for_tests(model, signature, narrower, folder / "references.safetensors")


def batches(file):
    return {case.name: len(case.calls[0].inputs["x"]) for case in file.cases}


def test_stored_cases_come_before_fresh_ones(tmp_path):
    store(tmp_path, DOUBLE)
    file = for_tests(tmp_path, DOUBLE)
    assert not file.problems
    assert list(batches(file).items()) == [
        ("stored/forward/smallest", 1),
        ("stored/forward/typical", 4),
        ("computed/forward/smallest", 1),
        ("computed/forward/typical", 4),
        ("computed/forward/max_batch", 64),
    ]
    calls = [case.calls[0] for case in file.cases]
    assert len({call.inputs["x"][0, 0].item() for call in calls}) == len(calls)
    assert all(call.outputs[0].values.equal(call.inputs["x"].flatten() * 2) for call in calls)


def test_stored_outputs_do_not_follow_the_model(tmp_path):
    store(tmp_path, DOUBLE)
    call = for_tests(tmp_path, DOUBLE.replace("* 2", "* 3")).cases[0].calls[0]
    assert call.outputs[0].values.equal(call.inputs["x"].flatten() * 2)


def test_writing_again_gives_the_same_bytes(tmp_path):
    store(tmp_path, DOUBLE)
    first = (tmp_path / "references.safetensors").read_bytes()
    store(tmp_path, DOUBLE)
    assert (tmp_path / "references.safetensors").read_bytes() == first


def test_constant_inputs_are_varied(tmp_path):
    source = with_forward("return x + y", "torch.ones(3), torch.ones(3)", parameters="x, y")
    inputs = store(tmp_path, source, dims={}).cases[-1].calls[0].inputs
    assert not torch.equal(inputs["x"], inputs["y"])


def test_large_cases_are_stored_as_a_seed_and_samples(tmp_path):
    store(tmp_path, LARGE)
    assert (tmp_path / "references.safetensors").stat().st_size < 200_000
    call = for_tests(tmp_path, LARGE).cases[1].calls[0]
    (output,) = call.outputs
    assert output.values.equal(call.inputs["x"].flatten()[output.indices] * 2)
    assert (
        "no longer gives the same"
        in for_tests(tmp_path, LARGE.replace("randn", "rand")).problems[0]
    )


def test_a_maximum_past_the_limit_is_reported_as_skipped(tmp_path):
    file = for_tests(tmp_path, LARGE, dims={"batch": (1, 2, 500)})
    assert "limit is 64" in file.skipped["computed/forward/max_batch"]


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        (DOUBLE.replace("batch, 4", "batch, 5"), "must have shape (batch, 5)"),
        (DOUBLE.replace("return x * 2", "return x, x"), "has the outputs ['output']"),
    ],
)
def test_stale_references_are_problems(tmp_path, changed, expected):
    store(tmp_path, DOUBLE)
    assert expected in for_tests(tmp_path, changed).problems[0]


def test_absent_and_damaged_references_are_problems(tmp_path):
    assert for_tests(tmp_path, DOUBLE).problems == ["references.safetensors does not exist yet"]
    (tmp_path / "references.safetensors").write_text("<<<<<<< HEAD")
    assert "cannot be read" in for_tests(tmp_path, DOUBLE).problems[0]


def test_a_narrower_artifact_gets_its_own_sizes(tmp_path):
    store(tmp_path, DOUBLE)
    file = for_tests(tmp_path, DOUBLE, narrowed={"batch": (4, 4, 8)})
    assert set(batches(file).values()) == {4, 8}
    assert list(file.skipped) == ["stored/forward/smallest"]


def test_an_artifact_may_repeat_a_pinned_dim(tmp_path):
    pinned = {"batch": (4, 4, 4)}
    assert set(batches(for_tests(tmp_path, DOUBLE, dims=pinned, narrowed=pinned)).values()) == {4}
