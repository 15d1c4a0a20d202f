"""Each kind of task gives in Triton what its pipeline gives, on published models."""

import json
from pathlib import Path

import numpy
import pytest
import tritonclient.http
from http_calls import post

import torch_artifacts
import torch_huggingface
from torch_checks import triton_server

SAMPLES = Path(torch_huggingface.__file__).with_name("samples")
PASSAGE = "Ada Lovelace was born in London."


@pytest.fixture(scope="module")
def server():
    with triton_server.running("tests/unit/triton/published_models.serve.sh") as addresses:
        yield addresses


def pipeline(name):
    return torch_artifacts.pipeline(f"models/pretrained/{name}_tvm.so")


def results(server, name, columns, **parameters):
    """Sends each input twice, as a batch of two."""
    inputs = [tritonclient.http.InferInput(each, [2, 1], "BYTES") for each in columns]
    for each, content in zip(inputs, columns.values(), strict=True):
        each.set_data_from_numpy(numpy.array([[content]] * 2, object))
    client = tritonclient.http.InferenceServerClient(server["http"])
    answer = client.infer(f"{name}_tvm_pipeline", inputs, parameters=parameters)
    return [rounded(each) for each in answer.as_numpy("result").flat]


def rounded(text):
    return json.loads(text, parse_float=lambda x: pytest.approx(float(x), abs=1e-4))


@pytest.mark.parametrize(
    ("name", "columns", "parameters"),
    [
        ("ner", {"text": PASSAGE}, {"aggregation_strategy": "simple"}),
        ("reranker", {"text": "Who?", "text_pair": PASSAGE}, {}),
        ("squad", {"question": "Where was she born?", "context": PASSAGE}, {}),
        ("timm", {"image": SAMPLES / "cat.jpg"}, {"top_k": 2}),
        ("whisper", {"audio": SAMPLES / "speech.flac"}, {}),
    ],
)
def test_a_result_is_the_pipelines_own(server, name, columns, parameters):
    want = pipeline(name)(
        columns if len(columns) > 1 else next(iter(columns.values())), **parameters
    )
    sent = {x: y.read_bytes() if isinstance(y, Path) else y for x, y in columns.items()}
    assert results(server, name, sent, **parameters) == [want] * 2


@pytest.mark.parametrize(("name", "kind"), [("timm", "image"), ("whisper", "audio")])
def test_bytes_are_never_taken_for_a_path(server, name, kind):
    for content in b"", bytes(SAMPLES / "cat.jpg"), (SAMPLES / "cat.jpg").read_bytes()[:999]:
        with pytest.raises(tritonclient.http.InferenceServerException, match=r"\[400\]"):
            results(server, name, {kind: content})


def test_a_file_can_be_the_whole_request(server):
    raw = {"Inference-Header-Content-Length": "0"}
    image = (SAMPLES / "cat.jpg").read_bytes()
    assert b"cat" in post(server, "models/timm_tvm_pipeline/infer", image, headers=raw).data


def test_a_model_with_an_encoder_generates(server):
    text = "Translate to German: The house is small."
    answer = post(server, "models/flan_tvm_pipeline/generate", {"text_input": text}).json()
    assert answer["text_output"] == pipeline("flan")(text)[0]["generated_text"]
