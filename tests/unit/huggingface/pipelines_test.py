"""The pipelines of tasks that take one call, at the edges of an artifact's dims."""

import shutil

import numpy
import PIL.Image
import pytest
import scratch_huggingface
import timm
import tiny_models
import transformers
from scratch_artifacts import Built
from scratch_models import with_forward
from tiny_models import SAMPLES

import torch_artifacts
from torch_artifacts import InputError
from torch_artifacts.tasks.pipelines import audio

TEXTS = ["The night", "Water boils", "", "A cat", "Which planet"]
LONG = "The night train. " * 20
# Every call is then padded, in both of its axes.
FIXED = {"batch": [2, 2, 2], "tokens": [24, 24, 24]}


def pipelines(folder, auto_class, task, model_type="bert", settings=None, **attributes):
    settings = {"num_hidden_layers": 1} | (settings or {})
    model = tiny_models.save(folder / "saved", auto_class, model_type, **settings)
    built = scratch_huggingface.build(folder / "saved", folder / "out", **attributes)
    ours = torch_artifacts.pipeline(built.path)
    shutil.rmtree(folder / "out")  # A loaded pipeline needs no files.
    return ours, task and transformers.pipeline(task, model, tokenizer=tiny_models.tokenizer())


def approximately(results):
    return [each | {"score": pytest.approx(each["score"], abs=1e-5)} for each in results]


def test_text_classification(tmp_path):
    auto_class = "AutoModelForSequenceClassification"
    ours, theirs = pipelines(tmp_path, auto_class, "text-classification", narrowed=FIXED)
    assert ours(TEXTS) == ours(TEXTS, batch_size=1) == approximately(theirs(TEXTS))
    assert ours(TEXTS, batch_size=5) == approximately(theirs(TEXTS))
    assert ours([]) == []
    with pytest.raises(InputError, match=r"takes at most 24.*truncation=True"):
        ours(LONG)
    assert ours(LONG, truncation=True) == approximately(
        theirs(LONG, truncation=True, max_length=24)
    )
    with pytest.raises(InputError, match="cannot read the input"):
        ours(5)
    with pytest.raises(InputError, match="is for text-classification"):
        ours.model.artifact.generate([1])


def test_a_classifier_that_cannot_ignore_padding_gets_none(tmp_path):
    arguments = "AutoModelForSequenceClassification", "text-classification", "gpt2"
    ours, theirs = pipelines(
        tmp_path, *arguments, {"pad_token_id": None}, dims={"tokens": [2, 4, 9]}
    )
    assert ours(TEXTS[:2], batch_size=2) == approximately(theirs(TEXTS[:2]))
    with pytest.raises(InputError, match="padding would change"):
        ours("")


def test_translation_takes_the_settings_for_its_languages(tmp_path):
    by_task = {"translation_en_to_de": {"prefix": "In German: ", "max_length": 7, "num_beams": 2}}
    settings = tiny_models.T5 | {"task_specific_params": by_task}
    model = tiny_models.save(tmp_path / "saved", "AutoModelForSeq2SeqLM", "t5", **settings)
    built = scratch_huggingface.build(tmp_path / "saved", tmp_path / "out", task="translation")
    ours = torch_artifacts.pipeline(built.path)
    inputs = ours.tokenizer("In German: A cat", return_tensors="pt")
    tokens = model.generate(**inputs, max_length=7, num_beams=2)[0]
    want = [{"translation_text": ours.tokenizer.decode(tokens, skip_special_tokens=True)}]
    assert ours("A cat", src_lang="en", tgt_lang="de") == want
    with pytest.raises(InputError, match="en_to_de"):
        ours("A cat")


def test_a_fine_tuned_timm_model(tmp_path):
    model, photo = timm.create_model("test_resnet", num_classes=7).eval(), SAMPLES / "cat.jpg"
    timm.models.save_for_hf(model, tmp_path / "saved", model_args={"num_classes": 7})
    ours = torch_artifacts.pipeline(
        scratch_huggingface.build(tmp_path / "saved", tmp_path / "o").path
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    want = model(transform(PIL.Image.open(photo))[None])[0].softmax(0).sort(descending=True)
    assert [x["score"] for x in ours(photo, top_k=7)] == pytest.approx(want.values.tolist())
    with pytest.raises(InputError, match="cannot read the input"):
        ours(SAMPLES / "text.txt")


def test_token_classification_drops_no_text_silently(tmp_path):
    auto_class = "AutoModelForTokenClassification"
    ours, theirs = pipelines(tmp_path, auto_class, "token-classification", dims=FIXED)
    assert ours(TEXTS[1]) == approximately(theirs(TEXTS[1]))
    with pytest.raises(InputError, match="at most 24"):
        ours(LONG)
    assert len(ours(LONG, truncation=True)) == 23
    assert ours(LONG, stride=4, aggregation_strategy="simple")[-1]["end"] >= len(LONG) - 1


def test_embeddings_keep_their_order_across_batches(tmp_path):
    ours, _ = pipelines(tmp_path, "AutoModel", None, dims={"batch": [1, 2, 2]})
    numpy.testing.assert_allclose(ours(TEXTS), [ours(each) for each in TEXTS], atol=1e-5)
    assert ours([]).shape == (0, 32)
    for inputs, message in ([TEXTS[0], LONG], "at most 48"), ([None], "must be a str"):
        with pytest.raises(InputError, match=message):
            ours(inputs)


def test_question_answering(tmp_path):
    ours, _ = pipelines(tmp_path, "AutoModelForQuestionAnswering", None)
    answers = ours(question="Which?", context=LONG, top_k=3)
    assert [LONG[x["start"] : x["end"]] for x in answers] == [x["answer"] for x in answers]
    assert ours(question=["Which?"] * 2, context=LONG) == [answers[0]] * 2
    for question, message in (LONG, "no room for the context"), (" ", "needs a `question`"):
        with pytest.raises(InputError, match=message):
            ours(question=question, context="Water")


def test_sound_is_read_as_one_channel_at_the_rate_of_the_model():
    content = (SAMPLES / "speech.flac").read_bytes()
    assert len(audio.decode(content, 8_000)) == len(audio.decode(content, 16_000)) // 2 == 42_400
    assert len(audio.decode(content[:-500], 16_000)) > 80_000
    for wrong in b"", b"not a sound", (SAMPLES / "cat.jpg").read_bytes():
        with pytest.raises(InputError, match="no sound"):
            audio.decode(wrong, 16_000)


def test_another_model_has_no_pipeline_and_keeps_its_own_generate(tmp_path):
    source = with_forward("return x + 1").replace("forward", "generate")
    artifact = Built(tmp_path, source, "package", ["m.pt"], methods=["generate"]).artifact
    assert (artifact.generate(numpy.ones((3, 4), numpy.float32)) == 2).all()
    with pytest.raises(InputError, match="not from a huggingface_model"):
        torch_artifacts.pipeline(artifact)
