"""Tests loading moved, damaged and incompatible artifacts, from Python and from C++."""

import dataclasses
import gc
import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from artifacts import WITH_CC, check_forward, each_backend, forward_inputs, manifest_of
from scratch_artifacts import run_cases

import torch_artifacts
from torch_artifacts import limits
from torch_artifacts.manifest import Manifest

pytestmark = each_backend
CASES = "tests/unit/hazards/hazards.cases.safetensors"


class ArtifactCopy:
    """A copy of an artifact's files, which a test may damage."""

    def __init__(self, backend, folder):
        self.backend, source = backend, Path(manifest_of(backend))
        self.manifest, self.path = Manifest.read(source), folder / source.name
        self.files = [folder / file.name for file in self.manifest.files]
        for path in self.path, *self.files:
            shutil.copyfile(source.parent / path.name, path)

    def cc_failures(self, **variables):
        """Returns the C++ test runner's output if it fails, or None if there is no C++ loader."""
        if self.backend not in WITH_CC:
            return None
        scratch = Path(tempfile.mkdtemp(dir=self.path.parent.parent))
        return run_cases(self.backend, self.path, CASES, scratch, os.environ | variables)

    def assert_loads(self):
        check_forward(torch_artifacts.load(self.files[0]), *forward_inputs())
        assert not self.cc_failures()

    def assert_refused(self, message):
        with pytest.raises(torch_artifacts.LoadError, match=message):
            torch_artifacts.load(self.path)
        output = self.cc_failures()
        assert output is None or (output.startswith("FAILED LoadError") and message in output)


@pytest.fixture
def copy(backend, tmp_path):
    (folder := tmp_path / "moved, with späces").mkdir()
    return ArtifactCopy(backend, folder)


def test_a_moved_folder_loads_with_its_manifest_as_an_editor_saves_it(copy):
    text = json.dumps(json.loads(copy.path.read_text()), indent=4, sort_keys=True)
    copy.path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    copy.assert_loads()


def test_a_loaded_artifact_does_not_depend_on_its_files(copy):
    artifact, x = torch_artifacts.load(copy.path), torch.rand(512)
    expected = artifact.spread(x)
    for corrupt in (lambda content: bytes(len(content)), lambda content: b""):
        for file in copy.files:
            file.write_bytes(corrupt(file.read_bytes()))
        for each in (artifact, artifact.new_instance()):
            check_forward(each, *forward_inputs())
            assert each.spread(x).equal(expected)


def test_damaged_files(copy):
    for file in copy.files:
        content = file.read_bytes()
        file.write_bytes(content[:-1])
        copy.assert_refused("but its manifest says")
        file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        copy.assert_refused("damaged, or from another build")
        file.unlink()
        copy.assert_refused("Keep it beside its manifest")
        file.write_bytes(content)


def test_damaged_manifests(copy):
    text = copy.path.read_text()
    for changed, message in [
        (text.replace('"max": 16', '"max": 64'), "it was edited or damaged"),
        (text.replace('"format_version": 1', '"format_version": 2'), "Upgrade the runtime"),
        (text[:100], "not a valid manifest"),
        ("[" * 10**6 + "]" * 10**6, "nested more than 100 levels"),
        ("[" * 101 + "]" * 101, "nested more than 100 levels"),
        (text + " " * limits.MANIFEST_BYTES, "larger than the limit of 16 MiB"),
    ]:
        copy.path.write_text(changed)
        copy.assert_refused(message)
    copy.path.unlink()
    copy.assert_refused("Keep the manifest beside")


def test_artifacts_for_another_machine(copy):
    target, replace = copy.manifest.target, dataclasses.replace
    for changes, message in [
        ({"backend": "other"}, "back end 'other' is not"),
        ({"versions": dict.fromkeys(copy.manifest.versions, "99.0")}, "99.0, but this process has"),
        ({"target": replace(target, cpu_features=["future"])}, "this CPU lacks future"),
        ({"target": replace(target, architecture="riscv64")}, "built for riscv64"),
    ]:
        replace(copy.manifest, **changes).write(copy.path)
        copy.assert_refused(message)


def test_bad_options(copy):
    for options, message in [
        ({"device": "cuda"}, "built for device 'cpu', not 'cuda'"),
        ({"threads": 0}, "threads must be a positive integer"),
    ]:
        with pytest.raises(torch_artifacts.LoadError, match=message):
            torch_artifacts.load(copy.path, **options)


def test_repeated_loads_leak_no_files_or_mappings(copy, tmp_path, monkeypatch):
    def held():
        check_forward(torch_artifacts.load(copy.path), *forward_inputs())
        gc.collect()
        deleted = Path("/proc/self/maps").read_text().count("(deleted)")
        return deleted, len(os.listdir("/proc/self/fd")), os.listdir(scratch)

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    first, *later = [held() for _ in range(8)]
    assert later == [first] * 7 and not first[2]


def test_a_read_only_temporary_folder_is_not_needed_or_is_named(copy, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/proc")
    if copy.backend == "aoti":
        with pytest.raises(torch_artifacts.LoadError, match="TMPDIR must name a writable folder"):
            torch_artifacts.load(copy.path)
        assert "TMPDIR must name a writable folder" in copy.cc_failures(TMPDIR="/proc")
    else:
        check_forward(torch_artifacts.load(copy.path), *forward_inputs())
        assert not copy.cc_failures(TMPDIR="/proc")
