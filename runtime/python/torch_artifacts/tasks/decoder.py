"""Runs a generator's `encode`, `prefill` and `decode` for one sequence."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.tasks import calls

if TYPE_CHECKING:
    from torch_artifacts.artifact import Artifact


class Decoder:
    """Owns an instance of the artifact, and knows which tokens its KV cache holds."""

    def __init__(self, artifact: "Artifact", context: int) -> None:
        self._instance, self._context = artifact.new_instance(), context
        self._chunk = calls.axis_range(artifact, "prefill", 0)
        self._cached: list[int] = []

    def encode(self, source: Array, pad_token_id: int | None) -> None:
        """Runs the encoder on token ids or on audio features, neither with a batch axis."""
        name = self._instance.method("encode").signature.inputs[0].name
        inputs = {name: source[None], "attention_mask": numpy.ones((1, len(source)), numpy.int64)}
        if name == "input_ids":
            inputs = calls.fit_tokens(self._instance, "encode", inputs, pad_token_id or 0)
        self._cached = []
        calls.call(self._instance, "encode", inputs)

    def copy_from(self, other: "Decoder") -> None:
        """Takes on another decoder's state, which is cheaper than running the encoder again."""
        self._instance.load_state(other._instance.save_state())
        self._cached = list(other._cached)

    def cached_prefix(self, tokens: Sequence[int]) -> int:
        """Returns how many of the first tokens are in the KV cache already."""
        pairs = enumerate(zip(self._cached, tokens, strict=False))
        return next((x for x, (a, b) in pairs if a != b), min(len(self._cached), len(tokens)))

    def logits_after(self, tokens: Sequence[int]) -> Array:
        """Returns the logits of the next token. It computes only what the KV cache lacks."""
        if not tokens:
            raise InputError("the prompt has no tokens")
        if len(tokens) > self._context:
            raise InputError(
                f"the context is full: it holds {self._context} tokens, and this sequence has "
                f"{len(tokens)}. Shorten the prompt, lower max_new_tokens, or raise `context` in "
                "the model's `dims`"
            )
        del self._cached[min(self.cached_prefix(tokens), len(tokens) - 1) :]
        while (start := len(self._cached)) < len(tokens):
            chunk = tokens[start : start + self._chunk.max]
            if len(chunk) < max(self._chunk.min, 2):
                chunk = chunk[:1]
                method, inputs = "decode", {"token": numpy.array(chunk[0], numpy.int64)}
            else:
                method, inputs = "prefill", {"input_ids": numpy.array(chunk, numpy.int64)}
            outputs = calls.call(self._instance, method, inputs | {"position": numpy.array(start)})
            self._cached += chunk
        return outputs["logits"]
