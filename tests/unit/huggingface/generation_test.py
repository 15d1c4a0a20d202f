"""`generate` in Python and C++, and the pipelines that generate, against transformers."""

import collections
import concurrent.futures
import subprocess

import numpy
import pytest
import scratch_huggingface
import tiny_models
import torch
import transformers

import torch_artifacts
from torch_artifacts import InputError
from torch_artifacts.tasks import sampling

PROMPT = [1, 40, 77, 120, 9, 250, 33, 34, 35, 61, 62]
Generator = collections.namedtuple("Generator", "model built")
_MODELS = {
    # The window is shorter than the prompt, which in turn takes two calls of `prefill`.
    "decoder": (
        ("AutoModelForCausalLM", "mistral"),
        {"num_key_value_heads": 2, "sliding_window": 6, "num_hidden_layers": 1},
        {"repetition_penalty": 1.2, "suppress_tokens": [5, 6], "bad_words_ids": [[62, 7], [8]]},
        {"prompt": [1, 4, 8]},
    ),
    "batched": (
        ("AutoModelForCausalLM", "mistral"),
        {"num_key_value_heads": 2, "sliding_window": 6, "num_hidden_layers": 1, "head_dim": 16},
        {},
        {"prompt": [1, 4, 8], "batch": [3, 3, 3]},
    ),
    "seq2seq": (
        ("AutoModelForSeq2SeqLM", "bart"),
        {"decoder_layers": 1, "encoder_layers": 1, "decoder_attention_heads": 4, "init_std": 0.5}
        | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
        {"forced_bos_token_id": 1, "begin_suppress_tokens": [3], "min_length": 6},
        {"tokens": [16, 16, 16], "prompt": [2, 2, 2]},
    ),
}


@pytest.fixture(scope="module")
def generators(tmp_path_factory):
    made = {}
    for name, (classes, settings, generation, dims) in _MODELS.items():
        folder = tmp_path_factory.mktemp(name)
        model = tiny_models.save(folder / "saved", *classes, generation, **settings)
        built = scratch_huggingface.build(folder / "saved", folder / "out", "tvm", dims=dims)
        made[name] = Generator(model, built)
    return made


@pytest.fixture(params=_MODELS)
def generator(request, generators):
    return generators[request.param]


def from_transformers(model, prompt=PROMPT, **options):
    ids = torch.tensor([prompt])
    tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    return tokens[1:] if model.config.is_encoder_decoder else tokens[len(prompt) :]


def from_cc(built, prompt=PROMPT, **options):
    """A -1 separates the prompts of a batch, and their results."""
    words = [*(f"{name}={float(value)}" for name, value in options.items()), *map(str, prompt)]
    command = ["tests/unit/huggingface/generate", built.path, *words]
    text = subprocess.check_output(command, text=True)
    if text.startswith("InputError"):
        raise InputError(text)
    return list(map(int, text.split()))


def from_python(built, prompt=PROMPT, **options):
    return list(built.artifact.generate(prompt, **options))


both_languages = pytest.mark.parametrize("generate", [from_python, from_cc])


def test_the_artifact_passes_its_cases(generator):
    assert not generator.built.failures()
    (logits,) = generator.built.cases().cases[-1].calls[-1].outputs
    assert 0 < logits.rounding_error < 1e-3 * logits.values.abs().max()


@both_languages
@pytest.mark.parametrize(
    "options",
    [{}, {"min_new_tokens": 30}, {"no_repeat_ngram_size": 2}, {"repetition_penalty": 0.5}],
)
def test_greedy_search_follows_the_generation_config(generator, generate, options):
    want = from_transformers(generator.model, max_new_tokens=30, **options)
    assert generate(generator.built, max_new_tokens=30, **options) == want


def test_it_stops_at_an_end_token_or_when_the_caller_does(generator):
    tokens = from_python(generator.built, max_new_tokens=20)
    options = {"max_new_tokens": 20, "eos_token_id": [299, tokens[8]], "min_length": 0}
    assert from_python(generator.built, **options) == tokens[: tokens.index(tokens[8]) + 1]
    assert from_cc(generator.built, max_new_tokens=20, stop_after=3) == tokens[:3]


def test_requests_do_not_share_a_cache(generator):
    prompts = [PROMPT, PROMPT[:4], PROMPT[::-1]]
    alone = [from_python(generator.built, each, max_new_tokens=9) for each in prompts]
    streams = [generator.built.artifact.generate(each, max_new_tokens=9) for each in prompts]
    assert list(zip(*streams, strict=True)) == list(zip(*alone, strict=True))


def test_a_batch_gives_each_prompt_the_tokens_that_it_gets_alone(generator):
    """There are more prompts than slots, and they end at different times."""
    prompts, built = [PROMPT[:n] for n in (11, 1, 4, 9, 2)], generator.built
    options = {"do_sample": True, "temperature": 2, "max_new_tokens": 14}
    options["eos_token_id"] = from_python(built, prompts[1], seed=8, **options)[7]
    alone = [from_python(built, x, seed=7 + n, **options) for n, x in enumerate(prompts)]
    pairs = list(built.artifact.generate_batch(prompts, seed=7, **options))
    assert [[token for index, token in pairs if index == n] for n in range(5)] == alone
    assert len(set(map(len, alone))) > 1 or generator.model.config.is_encoder_decoder
    slots = getattr(built.manifest.signature.dims.get("batch"), "max", 1)
    assert [index for index, _ in pairs[:slots]] == list(range(slots))
    joined = [token for each in prompts for token in (*each, -1)][:-1]
    assert (
        from_cc(built, joined, seed=7, **options) == [x for each in alone for x in (*each, -1)][:-1]
    )


def test_a_full_context_ends_only_its_own_sequence_of_a_batch(generators):
    built, options = generators["batched"].built, {"max_new_tokens": 9, "min_new_tokens": 9}
    indices = [index for index, _ in built.artifact.generate_batch([PROMPT * 4, [1]], **options)]
    assert collections.Counter(indices) == {0: 5, 1: 9}
    tokens = from_cc(built, [*PROMPT * 4, -1, 1], **options)
    assert (tokens.index(-1), len(tokens)) == (5, 15)


def test_a_slot_or_position_outside_the_cache_is_refused(generators):
    decode = generators["batched"].built.artifact.new_instance().decode
    for position, slot in (-1, 0), (48, 0), (0, 3), (0, -1):
        with pytest.raises(InputError, match="out of range"):
            decode(*(torch.tensor([0, each]) for each in (5, position, slot)))


@pytest.mark.parametrize(
    "backend", ["tvm", *(pytest.param(x, marks=pytest.mark.slow) for x in ("aoti", "executorch"))]
)
@pytest.mark.parametrize("name", ["batched", pytest.param("seq2seq", marks=pytest.mark.slow)])
def test_a_kv_cache_in_float16(tmp_path, generators, name, backend):
    model, built = generators[name]
    narrowed = {"batch": (2, 2, 2)} if name == "batched" else {}
    fields = {"dims": _MODELS[name][-1], "kv_cache_dtype": "float16"}
    half = scratch_huggingface.build(
        built.folder.parent / "saved", tmp_path, backend, narrowed, **fields
    )
    assert not half.failures()
    assert {x.dtype for x in half.manifest.signature.state if "keys" in x.name} == {"float16"}
    assert from_python(half, max_new_tokens=9) == from_transformers(model, max_new_tokens=9)


@pytest.mark.parametrize("options", [{}, {"top_k": 0, "top_p": 0.8}, {"min_p": 0.3}])
def test_a_seed_gives_the_same_tokens_in_both_languages(generator, options):
    options = options | {"do_sample": True, "temperature": 1.5, "max_new_tokens": 20}
    tokens = from_python(generator.built, seed=7, **options)
    assert from_cc(generator.built, seed=7, **options) == tokens
    assert from_python(generator.built, seed=8, **options) != tokens


def test_sampling_has_the_distribution_of_transformers():
    scores = torch.linspace(-2, 2, 12).roll(5)[None]
    settings = sampling.Settings(do_sample=True, temperature=1.3, top_k=8, top_p=0.85)
    random = numpy.random.RandomState(0)
    draws = [sampling.pick(scores[0].numpy(), settings, random) for _ in range(10_000)]
    scores = transformers.TopKLogitsWarper(8)(None, scores / 1.3)
    want = transformers.TopPLogitsWarper(0.85)(None, scores).softmax(1)[0].numpy()
    shares = numpy.bincount(draws, minlength=12) / len(draws)
    assert list(shares > 0) == list(want > 0)
    numpy.testing.assert_allclose(shares, want, atol=0.015)


@both_languages
@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (PROMPT, {"max_new_tokens": 60, "min_new_tokens": 60}, "context is full: it holds 48"),
        (PROMPT * 5, {}, "context is full|55 tokens, but the artifact takes at most 16"),
        ([], {}, "no tokens"),
        ([1, tiny_models.VOCABULARY], {}, "out of range"),
        (PROMPT, {"do_sample": True, "temperature": 0}, "temperature"),
        (PROMPT, {"top_p": 1.5}, "top_p"),
        (PROMPT, {"max_new_tokens": -1}, "max_new_tokens"),
        (PROMPT, {"num_beams": 2}, "beam search"),
    ],
)
def test_a_bad_request_is_an_input_error(generator, generate, prompt, options, message):
    with pytest.raises(InputError, match=message):
        generate(generator.built, prompt, **options)


def test_python_names_what_it_cannot_take(generator):
    for prompt, options, message in ("text", {}, "token ids"), (PROMPT, {"top_q": 1}, "top_q"):
        with pytest.raises(InputError, match=message):
            generator.built.artifact.generate(prompt, **options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"batch_size": 2}])
@pytest.mark.parametrize("name", ["decoder", "batched"])
def test_the_text_generation_pipeline(generators, name, options):
    model, built = generators[name]
    theirs = transformers.pipeline("text-generation", model, tokenizer=tiny_models.tokenizer())
    texts, options = ["The night", "Water boils at"], options | {"max_new_tokens": 12}
    ours = torch_artifacts.pipeline(built.path)
    assert ours(texts, do_sample=False, **options) == theirs(texts, do_sample=False, **options)


def test_a_long_prompt_is_cut_only_on_request(generator):
    ours, text = torch_artifacts.pipeline(generator.built.path), "The night train. " * 20
    with pytest.raises(InputError, match=r"context is full|truncation=True"):
        ours(text, max_new_tokens=5)
    assert ours(text, max_new_tokens=5, truncation=True)[0]["generated_text"]


@pytest.mark.parametrize("beams", [1, 3])
def test_an_encoder_runs_once_for_each_request(generators, monkeypatch, beams):
    model, built = generators["seq2seq"]
    ours, texts, methods = torch_artifacts.pipeline(built.artifact), ["The night", "Water"], []
    options = {"max_new_tokens": 12, "num_beams": beams}
    tokens = [from_transformers(model, ours.tokenizer(x).input_ids, **options) for x in texts]
    want = [{"generated_text": ours.tokenizer.decode(x, skip_special_tokens=True)} for x in tokens]
    run = torch_artifacts.Method._run
    monkeypatch.setattr(
        torch_artifacts.Method, "_run", lambda x, y: methods.append(x.signature.name) or run(x, y)
    )
    assert ours(texts, batch_size=2, **options) == want
    assert methods.count("encode") == len(texts)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: ours(text, **options)[0], texts * 4)) == want * 4
