"""distilbert/distilgpt2, by Hugging Face, under Apache-2.0, with its KV cache as state."""

from collections.abc import Iterator

import torch
import transformers

VOCABULARY = 50257
CONTEXT = 256
# "The Eiffel Tower is located in the city of"
PROMPT = [464, 412, 733, 417, 8765, 318, 5140, 287, 262, 1748, 286]


class Generator(transformers.GPT2LMHeadModel):
    """`prefill` and `decode` both return the logits of the next token."""

    length: torch.Tensor

    def __init__(self) -> None:
        super().__init__(transformers.GPT2Config(n_layer=6))
        # Only buffers can be state.
        shape = 1, self.config.n_head, CONTEXT, self.config.n_embd // self.config.n_head
        for index in range(self.config.n_layer):
            self.register_buffer(f"keys{index}", torch.zeros(shape), persistent=False)
            self.register_buffer(f"values{index}", torch.zeros(shape), persistent=False)
        self.register_buffer("length", torch.tensor(0), persistent=False)

    def prefill(self, tokens: torch.Tensor) -> torch.Tensor:
        """Starts a new sequence."""
        self.length.zero_()
        return self._extend(tokens)

    def decode(self, token: torch.Tensor) -> torch.Tensor:
        return self._extend(token.reshape(1))

    def _extend(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.transformer(tokens[None], self._cache(), use_cache=True).last_hidden_state
        self.length.add_(tokens.shape[0])
        logits: torch.Tensor = self.lm_head(hidden[0, -1])
        return logits

    def _cache(self) -> transformers.Cache:
        """Returns a KV cache over the buffers, anew on each call since tracing replaces them."""
        cache = transformers.StaticCache(self.config, max_cache_len=CONTEXT)
        for index, layer in enumerate(cache.layers):
            assert isinstance(layer, transformers.StaticLayer)
            layer.keys = self.get_buffer(f"keys{index}")
            layer.values = self.get_buffer(f"values{index}")
            layer.cumulative_length = self.length.clone()
            layer.device, layer.is_initialized = self.length.device, True
        return cache


def prefill_inputs(prompt: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (prompt,))


def decode_inputs() -> torch.Tensor:
    return torch.randint(VOCABULARY, ())


def get_cases() -> Iterator[tuple[str, list[tuple[str, torch.Tensor]]]]:
    steps = [("decode", torch.tensor(token)) for token in PROMPT[-3:]]
    yield "sentence", [("prefill", torch.tensor(PROMPT[:-3])), *steps]
