"""An artifact of a published model gives the answers that transformers gives."""

import os
from pathlib import Path

import numpy
import pytest
import torch
import transformers

import torch_artifacts
import torch_huggingface
from torch_artifacts.tasks.pipelines import audio

MODEL = os.environ["ARTIFACT"].partition("_")[0]
FOLDER = str(Path("..", os.environ["REPOSITORY"]).absolute())
SAMPLES = Path(torch_huggingface.__file__).with_name("samples")
TEXTS = [
    "The Rhine rises in Switzerland, and reaches the North Sea near Rotterdam.",
    "What a dreadful meal.",
    "NASA's café in Houston 🚀 is wonderful!",
]
PHOTOS = [str(SAMPLES / "cat.jpg"), str(SAMPLES / "coffee.jpg")]
GREEDY_64 = {"max_new_tokens": 64, "min_new_tokens": 64, "do_sample": False}


@pytest.fixture(scope="module")
def ours():
    return torch_artifacts.pipeline(f"models/pretrained/{os.environ['ARTIFACT']}.manifest.json")


def theirs(task):
    return transformers.pipeline(task, FOLDER, dtype=torch.float32, device="cpu")


def assert_same(got, want):
    """Scores may differ by rounding, and the corners of boxes by the pixel that they round to."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for key in want:
            if key == "box":
                assert got[key] == pytest.approx(want[key], abs=1)
            else:
                assert_same(got[key], want[key])
    elif isinstance(want, list):
        for pair in zip(got, want, strict=True):
            assert_same(*pair)
    else:
        assert got == (
            pytest.approx(want, abs=1e-3) if isinstance(want, float | numpy.floating) else want
        )


def compare(ours, *calls):
    reference = theirs(ours.task)
    for inputs, options in calls:
        want = reference(inputs, **options)
        assert want
        assert_same(ours(inputs, **options), want)


def minilm(ours):
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER)
    model = transformers.AutoModel.from_pretrained(FOLDER)
    tokens = [model(**tokenizer(x, return_tensors="pt")).last_hidden_state[0] for x in TEXTS]
    want = torch.nn.functional.normalize(torch.stack([each.mean(0) for each in tokens]))
    numpy.testing.assert_allclose(ours(TEXTS * 12), want.repeat(12, 1), atol=1e-5)
    numpy.testing.assert_allclose(ours(TEXTS[0]), want[0], atol=1e-5)
    with pytest.raises(torch_artifacts.InputError, match=r"302 tokens.*at most 256"):
        ours("cat " * 300)
    numpy.testing.assert_allclose(ours("cat " * 300, truncation=True), ours("cat " * 254))


def dinov2(ours):
    want = [each[0] for each in theirs("image-feature-extraction")(PHOTOS, pool=True)]
    numpy.testing.assert_allclose(ours(PHOTOS), want, atol=1e-3)


def sentiment(ours):
    compare(ours, (TEXTS[1], {}), (TEXTS * 12, {"top_k": None, "batch_size": 36}))


def reranker(ours):
    pairs = [{"text": "Where does the Rhine end?", "text_pair": each} for each in TEXTS]
    compare(ours, (pairs, {}), (pairs, {"function_to_apply": "none", "batch_size": 3}))


def ner(ours):
    windows = {"aggregation_strategy": "first", "stride": 32}
    compare(ours, (TEXTS, {}), (TEXTS[0], {"aggregation_strategy": "simple"}))
    compare(ours, ("It rained. " * 200 + TEXTS[0], windows))


def squad(ours):
    question = "Where does the Rhine rise?"
    inputs = transformers.AutoTokenizer.from_pretrained(FOLDER)(question, TEXTS[0])
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(FOLDER)
    outputs = model(torch.tensor([inputs.input_ids]))
    (start, first), (end, last) = (each[0].softmax(0).max(0) for each in outputs.to_tuple())
    span = {"start": inputs.token_to_chars(first).start, "end": inputs.token_to_chars(last).end}
    want = span | {"answer": "Switzerland", "score": float(start * end)}
    assert_same(ours(question=question, context=TEXTS[0]), want)
    long = "It rained all day. " * 300 + TEXTS[0]
    found = ours({"question": question, "context": long})
    assert long[found["start"] : found["end"]] == found["answer"] == "Switzerland"


def timm(ours):
    compare(ours, (PHOTOS[0], {}), (PHOTOS, {"batch_size": 2}))


def detr(ours):
    tall = transformers.image_utils.load_image(PHOTOS[0]).resize((190, 701))
    compare(ours, (PHOTOS, {}), (tall, {"threshold": 0}))


def speech():
    return audio.decode((SAMPLES / "speech.flac").read_bytes(), 16_000)


def wav2vec2(ours):
    long = numpy.tile(speech(), 7)
    compare(ours, (speech(), {"return_timestamps": "word"}), (long, {"chunk_length_s": 10}))
    assert "RATHER SELFISH" in ours(SAMPLES / "speech.flac")["text"]
    with pytest.raises(torch_artifacts.InputError, match="chunk_length_s"):
        ours(long)


def whisper(ours):
    long = numpy.concatenate([speech(), numpy.zeros(26 * 16_000, numpy.float32), speech()])
    compare(ours, (speech(), {}), (long, {"return_timestamps": True, "num_beams": 1}))
    at_44_khz = {"raw": audio.resample(speech(), 16_000, 44_100), "sampling_rate": 44_100}
    for sound in SAMPLES / "speech.flac", at_44_khz:
        assert "rather selfish" in ours(sound, num_beams=1)["text"]
    features = ours.feature_extractor(speech(), sampling_rate=16_000).input_features
    start = ours.tokenizer.encode("<|startoftranscript|><|en|><|transcribe|><|notimestamps|>")[2:-1]
    tokens = ours.model.artifact.generate(input_features=features, decoder_input_ids=start)
    text = ours.tokenizer.decode(list(tokens), skip_special_tokens=True)
    assert text == ours(speech(), num_beams=1)["text"]


def flan(ours):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FOLDER)
    text = f"Translate English to German: {TEXTS[0]}"
    ids = ours.tokenizer(text, return_tensors="pt").input_ids
    want = model.generate(ids, **GREEDY_64)[0, 1:].tolist()
    assert list(ours.model.artifact.generate(ids, **GREEDY_64)) == want
    for options in {}, {"num_beams": 3}:
        tokens = model.generate(ids, max_new_tokens=64, **options)[0]
        want = ours.tokenizer.decode(tokens, skip_special_tokens=True)
        assert ours(text, **options) == [{"generated_text": want}]


def generates(ours, prompt, ids):
    compare(ours, (prompt, GREEDY_64))
    want = theirs(ours.task).model.generate(torch.tensor([ids]), **GREEDY_64)[0, len(ids) :]
    assert list(ours.model.artifact.generate(ids, **GREEDY_64)) == want.tolist()


def distilgpt2(ours):
    generates(ours, TEXTS[0], ours.tokenizer(" ".join(TEXTS * 10)).input_ids)


def smollm2(ours):
    chat = [{"role": "user", "content": "Explain why the sky is blue."}]
    ids = ours.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    generates(ours, chat, ids)


@torch.no_grad()
def test_it_gives_the_answers_of_transformers(ours):
    globals()[MODEL](ours)
