"""Runs a generator's `encode`, `prefill` and `decode`, for the sequences in its KV cache."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.signature import Dim
from torch_artifacts.tasks import calls

if TYPE_CHECKING:
    from torch_artifacts.artifact import Artifact


class Decoder:
    """Owns an instance of the artifact, and knows which tokens each slot of its KV cache holds."""

    def __init__(self, artifact: "Artifact", context: int) -> None:
        self._instance, self._context = artifact.new_instance(), context
        self._chunk = calls.axis_range(artifact, "prefill", 0)
        self._is_batched = bool(artifact.method("decode").signature.inputs[0].shape)
        self._batch = calls.axis_range(artifact, "decode", 0) if self._is_batched else Dim(1, 1, 1)
        self.slots = range(self._batch.max)
        self._cached: list[list[int]] = [[] for _ in self.slots]

    def encode(self, source: Array, pad_token_id: int | None) -> None:
        """Runs the encoder on token ids or on audio features, neither with a batch axis."""
        name = self._instance.method("encode").signature.inputs[0].name
        inputs = {name: source[None], "attention_mask": numpy.ones((1, len(source)), numpy.int64)}
        if name == "input_ids":
            inputs = calls.fit_tokens(self._instance, "encode", inputs, pad_token_id or 0)
        self._cached = [[]]
        calls.call(self._instance, "encode", inputs)

    def copy_from(self, other: "Decoder") -> None:
        """Takes on another decoder's state, which is cheaper than running the encoder again."""
        self._instance.load_state(other._instance.save_state())
        self._cached = list(map(list, other._cached))

    def cached_prefix(self, slot: int, tokens: Sequence[int]) -> int:
        """Returns how many of the first tokens are in the slot already."""
        cached = self._cached[slot]
        if tokens[: len(cached)] == cached:
            return len(cached)
        pairs = enumerate(zip(cached, tokens, strict=False))
        return next((x for x, (a, b) in pairs if a != b), min(len(cached), len(tokens)))

    def logits_after(self, sequences: Mapping[int, Sequence[int]]) -> dict[int, Array]:
        """Returns the logits of each slot's next token. It computes only what the slot lacks."""
        logits, fewest = {}, max(self._chunk.min, 2)
        for slot, tokens in sequences.items():
            require_room(tokens, self._context)
            cached = self._cached[slot]
            del cached[min(self.cached_prefix(slot, tokens), len(tokens) - 1) :]
            while len(chunk := tokens[len(cached) : len(cached) + self._chunk.max]) >= fewest:
                inputs = {"input_ids": chunk, "position": len(cached), "slot": slot}
                logits[slot] = self._call("prefill", inputs)
                cached += chunk
        while slots := [x for x, tokens in sequences.items() if len(self._cached[x]) < len(tokens)]:
            tokens = [sequences[slot][len(self._cached[slot])] for slot in slots]
            logits |= zip(slots, self._decode(slots, tokens), strict=False)
        return logits

    def _decode(self, slots: Sequence[int], tokens: Sequence[int]) -> Array:
        inputs = {"token": tokens, "position": [len(self._cached[x]) for x in slots], "slot": slots}
        # A batch below the artifact's smallest repeats its items, which then write the same twice.
        shape = [max(len(slots), self._batch.min)] if self._is_batched else []
        logits = self._call("decode", {x: numpy.resize(y, shape) for x, y in inputs.items()})
        for slot, token in zip(slots, tokens, strict=True):
            self._cached[slot].append(token)
        return numpy.atleast_2d(logits)

    def _call(self, method: str, inputs: Mapping[str, object]) -> Array:
        arrays = {name: numpy.array(each, numpy.int64) for name, each in inputs.items()}
        return calls.call(self._instance, method, arrays)["logits"]


def require_room(tokens: Sequence[int], context: int) -> None:
    if not tokens:
        raise InputError("the prompt has no tokens")
    if len(tokens) > context:
        raise InputError(
            f"the context is full: it holds {context} tokens, and this sequence has "
            f"{len(tokens)}. Shorten the prompt, lower max_new_tokens, or raise `context` in "
            "the model's `dims`"
        )
