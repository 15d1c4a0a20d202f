"""An artifact's `.run` target."""

import json
import subprocess

import torch_huggingface


def run(artifact, *arguments):
    command = [f"models/pretrained/{artifact}.run.sh", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_prints_an_answer_for_each_text():
    lines = run("minilm_tvm", "some text", "cat " * 300, "--set", "truncation=true").stdout
    assert [len(json.loads(line)) for line in lines.splitlines()] == [384, 384]


def test_it_reads_files_from_where_it_was_started(monkeypatch):
    monkeypatch.setenv("BUILD_WORKING_DIRECTORY", torch_huggingface.__path__[0])
    result = run("whisper_tvm", "samples/speech.flac", "absent.wav", "--set=num_beams=1")
    assert "rather selfish" in json.loads(result.stdout)["text"]
    assert result.stderr == "error: this model takes audio files, and there is no 'absent.wav'\n"
