"""What huggingface_model makes of a folder: its task, dims and weights, or an error."""

import pytest
import safetensors.torch
import scratch_huggingface
import tiny_models
import torch
from tiny_models import edit_json, save, write_json

from torch_exporter import errors
from torch_exporter.capture.capture import capture
from torch_exporter.capture.narrowing import narrow
from torch_huggingface import pin


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


def refusal(saved, **attributes):
    with pytest.raises(errors.ExportError) as failure:
        scratch_huggingface.load(saved, **attributes)
    return errors.explain(failure.value, saved)


def ranges(model):
    return {name: (dim.min, dim.max) for name, dim in model.spec.dims.items()}


@pytest.mark.parametrize(
    ("auto_class", "task"),
    [
        ("AutoModel", "feature-extraction"),
        ("AutoModelForSequenceClassification", "text-classification"),
        ("AutoModelForTokenClassification", "token-classification"),
        ("AutoModelForQuestionAnswering", "question-answering"),
    ],
)
def test_the_task_and_the_dims_come_from_the_files(saved, auto_class, task):
    save(saved, auto_class, "roberta", pad_token_id=1)
    model, description = scratch_huggingface.load(saved)
    # RoBERTa's first two positions are not for tokens.
    assert (description.task, ranges(model)) == (task, {"batch": (1, 32), "tokens": (1, 46)})


def test_task_and_dims_override_the_files(saved):
    save(saved, "AutoModelForMaskedLM", "bert")
    assert "saved as BertForMaskedLM" in (message := refusal(saved))
    assert "Set `task`" in message and "feature-extraction" in message
    # This checkpoint has no pooler, which embeddings do not use.
    model, _ = scratch_huggingface.load(saved, "sentence-similarity", {"tokens": [4, 8, 16]})
    assert ranges(model)["tokens"] == (4, 16)


def test_shards_in_bfloat16_load_whole(saved):
    original = save(saved, "AutoModel", "bert", shard_size="20KB", dtype="bfloat16")
    shards = sorted(saved.glob("model-*"))
    assert len(shards) > 2
    loaded = scratch_huggingface.load(saved)[0].module.model
    torch.testing.assert_close(loaded.state_dict(), original.float().state_dict(), rtol=0, atol=0)
    shards[1].unlink()
    assert f"lacks {shards[1].name}" in refusal(saved)


def test_inputs_are_real_text(saved, tmp_path):
    save(saved, "AutoModel", "bert")
    (own := tmp_path / "own.txt").write_bytes("\ufeffÜber den Fluss\r\n\r\n".encode())
    built_in = (tiny_models.SAMPLES / "text.txt").read_text().replace("\n", " ")
    for samples, text in ([], built_in * 2), ([own], "Über den Fluss " * 9):
        model, _ = scratch_huggingface.load(saved, samples=samples)
        ids = model.inputs("forward", {"batch": 1, "tokens": 20}, 0).kwargs["input_ids"][0]
        assert tiny_models.tokenizer().decode(ids[1:]).rstrip("\ufffd") in text
    assert len(model.calibration_data(0)) == 16


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"task": "fill-mask"}, "knows automatic-speech-recognition, feature-extraction"),
        ({"task": "object-detection"}, "bert cannot do object-detection"),
        ({"task": "text-classification"}, "checkpoint lacks:\n  classifier.bias"),
        ({"dims": {"context": [9, 9, 9]}}, "this model has batch, tokens"),
        ({"dims": {"tokens": [1, 9, 49]}}, "tokens may be at most 48"),
    ],
)
def test_a_wrong_attribute_is_explained(saved, attributes, message):
    save(saved, "AutoModel", "bert")
    assert message in refusal(saved, **attributes)


@pytest.mark.parametrize("missing", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_missing_file_is_named(saved, missing):
    save(saved, "AutoModel", "bert")
    if missing == "tokenizer.json":  # This class would do without it.
        edit_json(saved / "tokenizer_config.json", tokenizer_class="BertTokenizer")
    (saved / missing).unlink()
    assert missing in (message := refusal(saved)) and "Add it to `files`" in message


def test_a_checkpoint_that_does_not_fit_is_refused(saved):
    save(saved, "AutoModel", "bert")
    edit_json(saved / "config.json", num_hidden_layers=1)
    assert "encoder.layer.1." in refusal(saved)
    edit_json(saved / "config.json", num_hidden_layers=2, intermediate_size=64)
    assert "intermediate.dense.weight" in refusal(saved)
    (saved / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(saved)


def test_no_code_of_the_repository_runs(saved):
    save(saved, "AutoModel", "bert")
    (saved / "own.py").write_text(f"open({str(saved / 'ran')!r}, 'w')")
    edit_json(saved / "config.json", auto_map={"AutoConfig": "own.C", "AutoModel": "own.M"})
    scratch_huggingface.load(saved)
    save_modules(saved, {"pooling_mode": "mean"})
    assert "never runs" in refusal(saved)
    (saved / "modules.json").unlink()
    edit_json(saved / "config.json", model_type="own")
    assert "never runs" in refusal(saved)
    assert not (saved / "ran").exists()


def save_modules(saved, pooling, *more):
    names = ["Transformer", "Pooling", *more]
    modules = [{"path": x, "type": f"sentence_transformers.models.{x}"} for x in names]
    write_json(saved / "modules.json", modules)
    write_json(saved / "Pooling/config.json", pooling)


@pytest.mark.parametrize(
    ("pooling", "pooled"),
    [
        ({"pooling_mode_cls_token": True}, lambda x: x[0]),
        ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda x: x.sum(0) / 3**0.5),
        ({"pooling_mode": "weightedmean"}, lambda x: (x[0] + 2 * x[1] + 3 * x[2]) / 6),
        (
            {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True},
            lambda x: torch.cat([x.amax(0), x.mean(0)]),
        ),
    ],
)
@torch.no_grad()
def test_it_pools_as_sentence_transformers_says(saved, pooling, pooled):
    original = save(saved, "AutoModel", "bert")
    want = pooled(original(torch.tensor([[1, 50, 60]])).last_hidden_state[0])
    dense = torch.nn.ModuleDict({"linear": torch.nn.Linear(len(want), 5)})
    save_modules(saved, pooling, "Dense", "Normalize")
    write_json(saved / "Dense/config.json", {"in_features": len(want), "out_features": 5})
    safetensors.torch.save_file(dense.state_dict(), saved / "Dense/model.safetensors")
    module = scratch_huggingface.load(saved)[0].module
    got = module(torch.tensor([[1, 50, 60, 0]]), torch.tensor([[1, 1, 1, 0]]))["embeddings"][0]
    torch.testing.assert_close(got, torch.nn.functional.normalize(dense.linear(want).tanh(), dim=0))


_FAMILIES = "bloom falcon gemma2 gemma3_text gpt_neox gptj granite olmo2 opt phi phi3 qwen2 qwen3"


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", [*_FAMILIES.split(), "gpt_bigcode", "mixtral", "t5", "marian"]
)
def test_generators_of_other_families_are_captured(saved, model_type):
    """Loading compares the fixed KV cache with the model's own, and capture does with eager."""
    seq2seq = {"t5": tiny_models.T5, "marian": {"decoder_start_token_id": 0, "decoder_layers": 1}}
    settings = {"num_key_value_heads": 4, "rotary_dim": 4, "word_embed_proj_dim": 32}
    auto_class = "AutoModelForSeq2SeqLM" if model_type in seq2seq else "AutoModelForCausalLM"
    save(saved, auto_class, model_type, **seq2seq.get(model_type, settings))
    for dims in [{}] if model_type in (*seq2seq, "opt") else [{}, {"batch": [2, 2, 2]}]:
        assert "decode" in capture(scratch_huggingface.load(saved, dims=dims)[0]).signature.methods


def test_a_recurrent_generator_is_refused(saved):
    save(saved, "AutoModelForCausalLM", "mamba")
    assert "only the KV cache of attention" in refusal(saved)


def test_pinning_takes_just_the_needed_files():
    shards = ["model-1.safetensors", "model-2.safetensors"]
    needed = ["1_Pooling/config.json", "config.json", *shards, "model.safetensors.index.json"]
    needed += ["modules.json", "spiece.model", "tokenizer_config.json"]
    others = ["README.md", "onnx/config.json", "pytorch_model.bin", "tokenizer_own.py", "tf.h5"]
    contents = {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}],
        "model.safetensors.index.json": {"weight_map": dict(enumerate(shards))},
    }
    assert pin.needed_files(others + needed, contents.get) == needed


def test_an_artifact_cannot_narrow_what_only_the_model_sets(saved):
    save(saved, "AutoModelForCausalLM", "gpt2", num_hidden_layers=1)
    signature = capture(scratch_huggingface.load(saved)[0]).signature
    with pytest.raises(errors.ExportError, match="Set 'context' on the model"):
        narrow(signature, {"context": [16, 16, 16]}, [])
