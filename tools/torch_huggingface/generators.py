"""The models that generate: `prefill` and `decode` over one KV cache, after any `encode`."""

import inspect
import random
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from torch_exporter.errors import ExportError
from torch_huggingface.dims import Dims
from torch_huggingface.kv_cache import KvCache
from torch_huggingface.samples import Inputs, Media, Texts
from torch_huggingface.single_pass import draws

Calls = list[tuple[str, Inputs]]
_CHECKED_TOKENS = 5


class Generator(torch.nn.Module):
    """`prefill` and `decode` write tokens from `position` on, and give the next one's logits."""

    kv_cache: KvCache
    example_logits: torch.Tensor  # What the model gave for a short text, with its own cache.

    def __init__(self, model: Any, texts: Texts, dims: Dims) -> None:
        super().__init__()
        self.model, self._texts, self._dims = model, texts, dims
        self._context = dims["context"][-1]
        self._parameters_of_model = list(inspect.signature(model.forward).parameters)
        _fix_rotary_frequencies(model, self._context)
        self._tokens = texts.token_ids(min(_CHECKED_TOKENS, self._context))[None]

    def prefill(self, input_ids: torch.Tensor, position: torch.Tensor) -> Inputs:
        return {"logits": self._logits(input_ids[None], position)[0, -1]}

    def decode(self, token: torch.Tensor, position: torch.Tensor) -> Inputs:
        return self.prefill(token[None], position)

    def _logits(self, input_ids: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _call_model(self, optional: Mapping[str, Any], **inputs: Any) -> torch.Tensor:
        optional = {"logits_to_keep": 1, **optional}
        inputs |= {x: optional[x] for x in optional if x in self._parameters_of_model}
        logits: torch.Tensor = self.model(**inputs, use_cache=True, return_dict=True).logits
        return logits

    def _require_same_logits(self, expected: torch.Tensor) -> None:
        """Raises ExportError unless the fixed KV cache gives what the model's own cache gave.

        No later test could tell, since the references come from this module too.
        """
        ids, last = self._tokens[0], self._tokens.shape[1] - 1
        if expected.isnan().any():
            return  # The checkpoint lacks weights, which the factory reports.
        advice = "Declare it with torch_model"
        try:
            for start, end in (0, last // 2), (last // 2, last):
                if end > start:
                    self.prefill(ids[start:end], torch.tensor(start))
            logits = self.decode(ids[last], torch.tensor(last))["logits"]
        except Exception as error:
            raise ExportError(f"the model fails on a KV cache of a fixed size. {advice}") from error
        if not (logits - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise ExportError(f"the model is wrong with a KV cache of a fixed size. {advice}.")
        for buffer in self.kv_cache.buffers():
            buffer.zero_()

    def prefill_inputs(self, prompt: int) -> Inputs:
        return {"input_ids": self._texts.token_ids(prompt), "position": torch.tensor(0)}

    def decode_inputs(self) -> Inputs:
        position = torch.tensor(random.randrange(min(self._context, 8)))
        return {"token": self._texts.token_ids(8)[random.randrange(1, 7)], "position": position}

    def cases(self) -> Iterator[tuple[str, Calls]]:
        yield "text", self._request()

    def calibration(self) -> Iterator[Calls]:
        for _ in range(draws(self._texts)):
            yield self._request()

    def _request(self) -> Calls:
        """Returns the calls that read a text: two chunks if they fit, and then single tokens."""
        chunk = self._dims["prompt"][1]
        ids = self._texts.token_ids(min(2 * chunk + 3, self._context))
        starts = range(0, len(ids) - chunk + 1, chunk)[:2]
        calls = [("prefill", "input_ids", ids[x : x + chunk], x) for x in starts]
        calls += [("decode", "token", ids[x], x) for x in range(len(starts) * chunk, len(ids))[:3]]
        return [(x, {name: value, "position": torch.tensor(at)}) for x, name, value, at in calls]


class DecoderOnly(Generator):
    def __init__(self, model: Any, texts: Texts, dims: Dims) -> None:
        super().__init__(model, texts, dims)
        example = model(self._tokens, use_cache=True, return_dict=True)
        self.example_logits = example.logits[0, -1]
        self.kv_cache = KvCache(example.get("cache"), self._context)
        self._require_same_logits(self.example_logits)

    def _logits(self, input_ids: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(input_ids.shape[1]) + position
        return self._call_model(
            {"position_ids": positions[None]},
            input_ids=input_ids,
            cache=self.kv_cache.writing_at(position),
        )


class EncoderDecoder(Generator):
    """`encode` stores each layer's keys and values for cross-attention, so they are made once."""

    source_mask: torch.Tensor

    def __init__(self, model: Any, texts: Texts, dims: Dims, sources: Texts | Media) -> None:
        super().__init__(model, texts, dims)
        self._sources = sources
        if isinstance(sources, Media) and sources.dims:
            raise ExportError(
                "huggingface_model knows only speech encoders whose input has a fixed length, as "
                "Whisper's has. Declare the model with torch_model."
            )
        inputs = sources.batch({"tokens": min(8, dims.get("tokens", [8])[-1])})
        hidden = model.get_encoder()(**inputs, return_dict=True).last_hidden_state
        example = self._with_own_cache(hidden, self._tokens)
        self.example_logits = example.logits[0, -1]
        self._source_shape = 1, dims.get("tokens", hidden.shape[1:2])[-1], hidden.shape[2]
        self.kv_cache = KvCache(example.cache.self_attention_cache, self._context)
        self.source_cache = KvCache(example.cache.cross_attention_cache, self._source_shape[1])
        mask = torch.ones(self._source_shape[:2], dtype=torch.int64)
        self.register_buffer("source_mask", mask, persistent=False)
        self._store(hidden, inputs)
        self._require_same_logits(self.example_logits)
        self.source_mask.fill_(1)
        for buffer in self.source_cache.buffers():
            buffer.zero_()

    def encode(self, **inputs: torch.Tensor) -> Inputs:
        hidden = self.model.get_encoder()(**inputs, return_dict=True).last_hidden_state
        self._store(hidden, inputs)
        return {"last_hidden_state": hidden}

    def _store(self, hidden: torch.Tensor, inputs: Inputs) -> None:
        # One step of the decoder fills the cache. Tracing drops the rest of that step as unused.
        step = self._with_own_cache(hidden, torch.zeros(1, 1, dtype=torch.int64))
        self.source_cache.store(step.cache.cross_attention_cache)
        if "input_ids" in inputs:
            mask = inputs["attention_mask"]
            padding = (0, self._source_shape[1] - mask.shape[1])
            self.source_mask.copy_(torch.nn.functional.pad(mask, padding))

    def _with_own_cache(self, hidden: Any, ids: torch.Tensor) -> Any:
        encoded = BaseModelOutput(hidden)
        return self.model(
            encoder_outputs=encoded, decoder_input_ids=ids, use_cache=True, return_dict=True
        )

    def _logits(self, input_ids: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        caches = self.kv_cache.writing_at(position), self.source_cache.stored()
        # The decoder finds its keys and values in the cache, and reads only this tensor's shape.
        hidden: Any = torch.zeros(self._source_shape)
        return self._call_model(
            {"attention_mask": self.source_mask} if isinstance(self._sources, Texts) else {},
            encoder_outputs=BaseModelOutput(hidden),
            decoder_input_ids=input_ids,
            cache=transformers.EncoderDecoderCache(*caches),
        )

    def encode_inputs(self, tokens: int = 0) -> Inputs:
        return self._sources.batch({"tokens": tokens})

    def _request(self) -> Calls:
        source = self.encode_inputs(self._dims.get("tokens", (0, 0))[1])
        return [("encode", source), *super()._request()]


def _fix_rotary_frequencies(model: Any, context: int) -> None:
    """Turns off the branch that rescales rotary embeddings, which only a long sequence takes."""
    for module in model.modules():
        kind = getattr(module, "rope_type", None)
        if kind in ("dynamic", "longrope"):
            config = module.config
            limit = config.max_position_embeddings
            if kind == "longrope":
                limit = config.rope_parameters["original_max_position_embeddings"]
            if context > limit:
                raise ExportError(
                    f"the model changes its rotary embeddings after {limit} tokens, which a KV "
                    f"cache cannot follow. In `dims`, set context to at most {limit}."
                )
            module.rope_type = "default"
