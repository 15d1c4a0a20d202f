"""Saves a model with the architecture of Qwen2.5-0.5B and random weights, which are as fast."""

import sys
from pathlib import Path
from typing import Any

import torch
import transformers

if __name__ == "__main__":
    beside_tokenizer, folder = map(Path, sys.argv[1:])
    config = transformers.AutoConfig.for_model(
        "qwen2",
        vocab_size=151_936,
        hidden_size=896,
        intermediate_size=4864,
        num_hidden_layers=24,
        num_attention_heads=14,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    auto_class: Any = transformers.AutoModelForCausalLM
    auto_class.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(beside_tokenizer.parent).save_pretrained(folder)
