import json
import shutil
import tempfile

import pytest
import torch

import torch_artifacts

PACKAGE, MANIFEST = "linear_aoti.pt2", "linear_aoti.manifest.json"


@pytest.fixture
def folder(tmp_path):
    (copy := tmp_path / "moved, with späces").mkdir()
    for name in PACKAGE, MANIFEST:
        shutil.copyfile(f"models/{name}", copy / name)
    return copy


def refusal(path, **options):
    with pytest.raises(torch_artifacts.LoadError) as failure:
        torch_artifacts.load(path, **options)
    return str(failure.value)


@pytest.mark.parametrize("name", [PACKAGE, MANIFEST])
def test_a_moved_folder_loads_and_leaves_nothing_behind(folder, name, monkeypatch):
    x = torch.randn(2, 4)
    expected = torch_artifacts.load(f"models/{PACKAGE}")(x)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    assert torch_artifacts.load(folder / name)(x).equal(expected)
    assert {path.name for path in folder.iterdir()} == {PACKAGE, MANIFEST}


def test_damaged_files(folder):
    content = (folder / PACKAGE).read_bytes()
    (folder / PACKAGE).write_bytes(content[:-1])
    assert "but its manifest says" in refusal(folder / PACKAGE, verify=False)
    (folder / PACKAGE).write_bytes(content[::-1])
    assert "SHA-256" in refusal(folder / PACKAGE)
    (folder / PACKAGE).unlink()
    assert "Keep it beside its manifest" in refusal(folder / MANIFEST)
    (folder / MANIFEST).write_text("{")
    assert "not a valid manifest" in refusal(folder / MANIFEST)
    (folder / MANIFEST).unlink()
    assert "Keep the manifest beside" in refusal(folder / PACKAGE)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("format_version", 2, "Upgrade the runtime"),
        ("backend", "other", "back end 'other' is not installed"),
        ("versions", {"torch": "2.0.1"}, "built with torch 2.0.1"),
        ("target", {"cpu_features": ["future"]}, "this CPU lacks future"),
        ("target", {"architecture": "aarch64"}, "built for aarch64"),
    ],
)
def test_artifacts_for_another_machine(folder, key, value, message):
    manifest = json.loads((folder / MANIFEST).read_text())
    manifest[key] = manifest[key] | value if isinstance(value, dict) else value
    (folder / MANIFEST).write_text(json.dumps(manifest))
    assert message in refusal(folder / PACKAGE)


def test_bad_options(folder):
    assert "built for device 'cpu', not 'cuda'" in refusal(folder / PACKAGE, device="cuda")
    assert "threads must be a positive integer" in refusal(folder / PACKAGE, threads=0)


def test_an_unusable_temporary_folder_is_named(folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(folder / "absent"))
    assert "TMPDIR" in refusal(folder / PACKAGE)
