"""Tests the `torch-artifacts` command."""

import shutil
from pathlib import Path

import pytest

from torch_artifacts.cli import main
from torch_artifacts.testing.cases import CaseFile

LINEAR, REFERENCES = "models/linear_tvm.so", "models/linear.references.safetensors"


def test_inspect(capsys):
    main(["inspect", "models/decoder_tvm.manifest.json"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"dim prompt: 1 to 16, typically 4", "input 'tokens': int64 (prompt)"} <= set(lines)


def test_verify_replays_references(capsys):
    main(["verify", LINEAR, "--references", REFERENCES])
    assert capsys.readouterr().out.count("PASSED") == 2


def test_verify_fails_on_one_wrong_number(tmp_path):
    file = CaseFile.read(Path(REFERENCES))
    file.cases[1].calls[0].outputs[0].values[3] += 1
    file.write(tmp_path / "wrong")
    with pytest.raises(SystemExit, match=r"1 of \d+ elements differ"):
        main(["verify", LINEAR, "--references", str(tmp_path / "wrong")])


@pytest.mark.parametrize(
    ("references", "message"),
    [("models/decoder.references.safetensors", "no case"), ("absent", "cannot read absent")],
)
def test_verify_never_passes_without_a_case(references, message):
    with pytest.raises(SystemExit, match=message):
        main(["verify", LINEAR, "--references", references])


def test_verify_names_a_damaged_file(tmp_path):
    for path in Path("models").glob("linear_tvm.*"):
        shutil.copyfile(path, tmp_path / path.name)
    weights = tmp_path / "linear_tvm.weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(SystemExit, match=r"weights\.safetensors does not match"):
        main(["verify", str(tmp_path / "linear_tvm.so")])
