"""Loads the artifacts in v1/, which the first release wrote, from Python and from C++."""

import json
from pathlib import Path

import pytest
import torch
from scratch_artifacts import run_cases

import torch_artifacts
from torch_artifacts.manifest import Manifest, digest
from torch_artifacts.signature import UnknownAxis
from torch_artifacts.testing.cases import CaseFile
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay

V1 = Path("tests/unit/formats/v1")
REFERENCES = V1 / "memory.references.safetensors"
WITH_CC = ["aoti", "executorch", "executorch_separate", "torchscript", "tvm"]


@pytest.mark.parametrize("name", [*WITH_CC, "package"])
@pytest.mark.parametrize("options", [{}, {"threads": 1, "mmap": True}], ids=str)
def test_it_gives_the_references(name, options):
    artifact = torch_artifacts.load(V1 / f"{name}.manifest.json", **options)
    signature, cases = artifact.manifest.signature, CaseFile.read(REFERENCES).cases
    assert len(cases) > 1
    for case in cases:
        artifact.reset()
        assert not replay(case, signature, flat_caller(artifact), Tolerances("float32"))


@pytest.mark.parametrize("name", WITH_CC)
def test_it_gives_the_references_in_cc(name, tmp_path):
    manifest = V1 / f"{name}.manifest.json"
    assert not run_cases("tests/unit/formats/runner", manifest, REFERENCES, tmp_path)


@pytest.mark.parametrize("name", [*WITH_CC, "package"])
def test_its_state_can_be_saved_and_survives_a_failed_call(name):
    artifact, x = torch_artifacts.load(V1 / f"{name}.manifest.json"), torch.ones(64, 32)
    artifact(x, torch.tensor([1]))
    (fork := artifact.new_instance()).load_state(artifact.save_state())
    with pytest.raises(torch_artifacts.InputError):
        artifact(x, torch.tensor([4]))
    assert fork(x, torch.tensor([2])).equal(artifact(x, torch.tensor([2])))


def test_files_get_roles_and_unknown_axes_no_bound(tmp_path):
    def roles(path):
        return [file.role for file in Manifest.read(path).files]

    assert roles(V1 / "aoti.manifest.json") == ["code"]
    assert roles(V1 / "tvm.manifest.json") == ["code", "weights"]
    for backend in "aoti_cuda", "tensorrt":
        content = json.loads((V1 / "tvm.manifest.json").read_text()) | {"backend": backend}
        del content["sha256"]
        (tmp_path / backend).write_text(json.dumps(content | {"sha256": digest(content)}))
        assert roles(tmp_path / backend) == ["code", "state"]
    (output,) = Manifest.read(V1 / "torchscript.manifest.json").signature.methods["forward"].outputs
    assert output.shape == (UnknownAxis(), UnknownAxis())
