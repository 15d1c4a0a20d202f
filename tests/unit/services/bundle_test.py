"""Tests that an artifact_bundle's tar is reproducible, and that its artifacts load."""

import os
import tarfile

import torch

import torch_artifacts
from torch_exporter.packaging import bundle


def test_artifacts_load_from_the_unpacked_tar(tmp_path):
    with tarfile.open("tests/unit/services/release.tar") as archive:
        assert {(x.uid, x.uname, x.mtime) for x in archive} == {(0, "", 946684800)}
        assert {x.mode for x in archive if x.name.endswith(".json")} == {0o644}
        archive.extractall(tmp_path, filter="data")
    assert len(os.listdir(tmp_path / "srv/artifacts")) == 6
    decoder = torch_artifacts.load(tmp_path / "srv/artifacts/decoder_et.pte")
    assert decoder.decode(torch.tensor(1)).shape == (50,)


def test_only_names_and_contents_count(tmp_path):
    for number, name in enumerate("ab"):
        (tmp_path / name / "folder").mkdir(parents=True)
        for file in ("größe 1", "folder/inner")[:: 1 - 2 * number]:
            (tmp_path / name / file).write_text(file)
            (tmp_path / name / file).chmod(0o600 + 0o155 * number)
            os.utime(tmp_path / name / file, (number, number))
        sources = {"x/größe 1": "größe 1", "data": "folder", "y/z/again": "größe 1"}
        files = {path: str(tmp_path / name / file) for path, file in sources.items()}
        bundle.write(tmp_path / f"{name}.tar", files)
    assert (tmp_path / "a.tar").read_bytes() == (tmp_path / "b.tar").read_bytes()
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert archive.getmember("y/z/again").linkname == "../../x/größe 1"
        assert archive.extractfile("data/inner").read() == b"folder/inner"
