"""Saves small models with random weights, as a user's save_pretrained would."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers

import torch_huggingface

transformers.logging.disable_progress_bar()
SAMPLES = Path(torch_huggingface.__file__).with_name("samples")
VOCABULARY = 300
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 48,
    # Larger weights than usual make the output depend on the whole input.
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
T5 = {"d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 1, "decoder_start_token_id": 0}


def tokenizer(**options):
    inner = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "</s>"]
    inner.train(str(SAMPLES / "text.txt"), VOCABULARY, special_tokens=special, show_progress=False)
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", "<s> $A </s> $B:1", [("<s>", 1), ("</s>", 2)]
    )
    whole = tokenizers.Tokenizer.from_str(inner.to_str())
    names = dict(zip(["pad_token", "bos_token", "eos_token"], special, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, **names, **options)


def save(folder, auto_class, model_type, generation=None, shard_size="1GB", **settings):
    """Returns the model, after saving it and a tokenizer in `folder`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    model = getattr(transformers, auto_class).from_config(config).eval()
    if generation:
        model.generation_config.update(**generation)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer().save_pretrained(folder)
    return model


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)
