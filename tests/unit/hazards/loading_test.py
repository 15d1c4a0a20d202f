"""Tests loading moved, damaged and incompatible artifacts, from Python and from C++."""

import concurrent.futures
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
            path.parent.mkdir(exist_ok=True)
            shutil.copyfile(source.parent / path.relative_to(folder), path)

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
            assert each.assets == {"labels.txt": b"first\nsecond\n"}


def test_overlapping_calls_do_not_depend_on_the_files_either(copy):
    artifact, x = torch_artifacts.load(copy.path, threads=1), torch.rand(512)
    expected = artifact.spread(x)
    for file in copy.files:
        before = file.stat()
        # This is a valid program still, but with other results.
        file.write_bytes(file.read_bytes().replace(b"aten::add", b"aten::sub"))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        instances = [artifact.new_instance() for _ in range(16)]
        assert all(pool.map(lambda each: each.spread(x).equal(expected), instances))


def test_a_mapped_artifact_outlives_its_deleted_files(copy):
    artifact = torch_artifacts.load(copy.path, mmap=True)
    shutil.rmtree(copy.path.parent)
    check_forward(artifact, *forward_inputs())


def test_files_are_found_by_role_and_not_by_order(copy):
    dataclasses.replace(copy.manifest, files=copy.manifest.files[::-1]).write(copy.path)
    copy.assert_loads()


def test_files_must_have_valid_roles_and_stay_below_the_folder(copy):
    (code, *others), replace = copy.manifest.files, dataclasses.replace
    for files, message in [
        (others, "role is missing, repeated or unknown"),
        ([code, code, *others], "role is missing, repeated or unknown"),
        ([code, replace(code, role="notes"), *others], "role is missing, repeated or unknown"),
        ([code, replace(code, cpu="future"), *others], "role is missing, repeated or unknown"),
        ([replace(code, name=f"../{code.name}"), *others], "must be in its folder"),
        ([replace(code, name=str(copy.files[0])), *others], "must be in its folder"),
    ]:
        replace(copy.manifest, files=files).write(copy.path)
        copy.assert_refused(message)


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
        (text.replace('"format_version": 2', '"format_version": 3'), "Upgrade the runtime"),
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
        ({"cpu": "future"}, "has code for .*, not 'future'"),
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
