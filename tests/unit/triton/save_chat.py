"""Saves a tiny chat model, whose context is long enough that an answer can be cut short."""

import sys

import tiny_models

TEMPLATE = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}assistant:"
settings = {"num_key_value_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 2048}
tiny_models.save(sys.argv[1], "AutoModelForCausalLM", "llama", **settings)
tiny_models.tokenizer(chat_template=TEMPLATE).save_pretrained(sys.argv[1])
