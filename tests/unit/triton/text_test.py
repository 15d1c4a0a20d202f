"""Hugging Face models in Triton: a text encoder, and a generator that streams."""

import concurrent.futures
import json
import time
from pathlib import Path

import numpy
import pytest
from http_calls import infer, post, tensor

import torch_artifacts
from torch_checks import triton_server


@pytest.fixture(scope="module")
def server():
    with triton_server.running("tests/unit/triton/text_models.serve.sh") as addresses:
        yield addresses


@pytest.fixture(scope="module")
def chat():
    return torch_artifacts.pipeline("tests/unit/triton/chat.so")


def generate(server, text, endpoint="generate", **parameters):
    body = {"text_input": text, "parameters": parameters}
    return post(server, f"models/chat_pipeline/{endpoint}", body)


def events(response):
    return [json.loads(x.removeprefix(b"data: ")) for x in response.data.splitlines() if x]


def test_texts_get_the_vectors_of_the_pipeline_and_a_bad_one_fails_alone(server):
    embed = torch_artifacts.pipeline("models/pretrained/minilm_tvm.so")
    texts = ["A cat sat.", 'Größe "und" 重さ\n', "word " * 300, "The night train is late."] * 6
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        inputs = [tensor("text", "BYTES", [[each]]) for each in texts]
        answers = list(pool.map(lambda x: infer(server, "minilm_tvm_pipeline", x), inputs))
    for text, (status, answer) in zip(texts, answers, strict=True):
        if len(text) > 1000:
            assert status == 400 and "truncation" in answer
        else:
            numpy.testing.assert_allclose(answer["embeddings"], embed(text), atol=1e-5)
    assert infer(server, "minilm_tvm_pipeline", inputs[2], truncation=True)[0] == 200


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\2\0\0\0\xff\xfe", b"UTF-8"),
        (b"\xff\0\0\0cut off", b"incomplete"),
        (b"\0\0\x20\0" + bytes(2**21), b"at most 1048576 bytes"),
    ],
    ids=["encoding", "cut off", "oversize"],
)
def test_bad_bytes_get_400(server, content, message):
    entry = {"name": "text", "datatype": "BYTES", "shape": [1, 1]}
    header = json.dumps({"inputs": [entry | {"parameters": {"binary_data_size": len(content)}}]})
    headers = {"Inference-Header-Content-Length": str(len(header))}
    path = "models/minilm_tvm_pipeline"
    response = post(server, f"{path}/infer", header.encode() + content, headers=headers)
    assert response.status == 400 and message in response.data
    assert post(server, f"{path}/generate", {"text": "Hello"}).status == 200


def test_64_interleaved_conversations_get_the_text_that_they_get_alone(server, chat):
    prompts = [f"{'The night ' * (1 + n % 7)}{n}" for n in range(64)]
    options = [{"max_new_tokens": 20 + n, "do_sample": n % 2 == 1, "seed": n} for n in range(64)]

    def streamed(prompt, own):
        return events(generate(server, prompt, "generate_stream", stream=True, **own))

    with concurrent.futures.ThreadPoolExecutor(64) as pool:
        answers = list(pool.map(streamed, prompts, options))
    assert max(map(len, answers)) > 10
    for prompt, own, parts in zip(prompts, options, answers, strict=True):
        tokens = list(chat.model.artifact.generate(chat.tokenizer(prompt).input_ids, **own))
        assert [token for x in parts for token in numpy.ravel(x["output_ids"])] == tokens
        text = chat.tokenizer.decode(tokens, skip_special_tokens=True)
        assert "".join(each["text_output"] for each in parts) == text
        assert parts[-1]["finish_reason"] == ("stop" if tokens[-1] == 2 else "length")


def test_a_chat_gets_the_answer_of_the_pipeline(server, chat):
    turns = [("system", "Be kind"), ("user", "Hi"), ("assistant", "Yes?"), ("user", "Why?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    want = chat(messages, do_sample=False, max_new_tokens=9)[0]["generated_text"][-1]["content"]
    body = {"system": "Be kind", "text_input": ["Hi", "Yes?", "Why?"]}
    body["parameters"] = {"chat": True, "max_new_tokens": 9}
    assert post(server, "models/chat_pipeline/generate", body).json()["text_output"] == want


def test_an_answer_ends_where_the_context_does(server):
    answer = generate(
        server, "a " * 3000, truncation=True, max_new_tokens=3000, min_new_tokens=3000
    )
    assert answer.json()["finish_reason"] == "length"
    assert len(answer.json()["output_ids"]) == 1025


@pytest.mark.parametrize(
    ("text", "parameters", "message"),
    [
        ("a " * 3000, {}, "context is full"),
        (["a", "b"], {"chat": True}, "ending with the user's"),
        ("a", {"temperature": "hot"}, "temperature must be of type float"),
        ("a", {"top_p": 1.5}, "between 0 and 1"),
        ("a", {"custom_generate": "x/y"}, "no request parameter 'custom_generate'"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_to_generate_gets_400(server, text, parameters, message):
    response = generate(server, text, **parameters)
    assert response.status == 400 and message in response.json()["error"]


def cpu_ticks(model):
    for process in Path("/proc").glob("[0-9]*"):
        if f"text_models.models/models/{model}/".encode() in (process / "cmdline").read_bytes():
            return sum(map(int, (process / "stat").read_text().rpartition(")")[2].split()[11:13]))
    raise AssertionError(f"no process runs {model}")


def test_generating_stops_when_the_client_goes_away(server):
    """It counts the model's CPU time, which other load does not change."""

    def ticks_of(is_abandoned):
        before = cpu_ticks("chat_pipeline")
        body = {"text_input": "a", "parameters": {"stream": True, "min_new_tokens": 2000}}
        body["parameters"]["max_new_tokens"] = 2000
        path = "models/chat_pipeline/generate_stream"
        for _ in range(2):
            response = post(server, path, body, preload_content=False)
            response.read(1 if is_abandoned else None)
            response.close()
        ticks = None
        while ticks != (ticks := cpu_ticks("chat_pipeline")):
            time.sleep(0.5)
        return ticks - before

    assert ticks_of(is_abandoned=True) < ticks_of(is_abandoned=False) / 2
