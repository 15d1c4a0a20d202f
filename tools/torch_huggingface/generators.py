"""The models that generate: `prefill` and `decode` over one KV cache, after any `encode`."""

import inspect
import itertools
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

    _ADVICE = "Declare it with torch_model"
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

    def store_caches_as(self, dtype: torch.dtype) -> None:
        for cache in (each for each in self.children() if isinstance(each, KvCache)):
            cache.to(dtype)

    def _logits(self, input_ids: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _call_model(self, optional: Mapping[str, Any], **inputs: Any) -> torch.Tensor:
        optional = {"logits_to_keep": 1, **optional}
        inputs |= {x: optional[x] for x in optional if x in self._parameters_of_model}
        logits: torch.Tensor = self.model(**inputs, use_cache=True, return_dict=True).logits
        return logits

    def _require_same_logits(self) -> None:
        """Raises ExportError unless the fixed KV cache gives what the model's own cache gave.

        No later test could tell, since the references come from this module too.
        """
        expected, advice = self.example_logits, self._ADVICE
        if expected.isnan().any():
            return  # The checkpoint lacks weights, which the factory reports.
        try:
            logits = self._logits_of_example(self._tokens[0])
        except Exception as error:
            raise ExportError(f"the model fails on a KV cache of a fixed size. {advice}") from error
        if not (logits - expected).abs().max() <= 1e-3 * expected.abs().max():
            raise ExportError(f"the model is wrong with a KV cache of a fixed size. {advice}.")
        self.kv_cache.clear()

    def _logits_of_example(self, ids: torch.Tensor) -> torch.Tensor:
        last = len(ids) - 1
        for start, end in (0, last // 2), (last // 2, last):
            if end > start:
                self.prefill(ids[start:end], torch.tensor(start))
        return self.decode(ids[last], torch.tensor(last))["logits"]

    def prefill_inputs(self, prompt: int) -> Inputs:
        return {"input_ids": self._texts.token_ids(prompt), "position": torch.tensor(0)}

    def decode_inputs(self) -> Inputs:
        """Starts a text. After unwritten positions, a model would magnify any rounding error."""
        return {"token": self._texts.token_ids(8)[0], "position": torch.tensor(0)}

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
        self.kv_cache = KvCache(example.get("cache"), self._context, dims.get("batch", [1])[-1])
        self._require_same_logits()

    def _logits(
        self, input_ids: torch.Tensor, position: torch.Tensor, slots: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self._call_model(
            {"position_ids": position.reshape(-1, 1) + torch.arange(input_ids.shape[1])},
            input_ids=input_ids,
            cache=self.kv_cache.writing_at(position, slots),
        )


class BatchedDecoder(DecoderOnly):
    """Keeps a sequence in each slot of its KV cache. `decode` adds a token to several at once."""

    _ADVICE = "Leave `batch` out of `dims`, or declare the model with torch_model"

    def prefill(  # type: ignore[override]
        self, input_ids: torch.Tensor, position: torch.Tensor, slot: torch.Tensor
    ) -> Inputs:
        return {"logits": self._logits(input_ids[None], position, slot[None])[0, -1]}

    def decode(  # type: ignore[override]
        self, token: torch.Tensor, position: torch.Tensor, slot: torch.Tensor
    ) -> Inputs:
        return {"logits": self._logits(token[:, None], position, slot)[:, -1]}

    def _logits_of_example(self, ids: torch.Tensor) -> torch.Tensor:
        """Decodes the example's last token beside a shorter sequence."""
        last = len(ids) - 1
        if last:
            self.prefill(ids[:last], torch.tensor(0), torch.tensor(0))
        positions = torch.tensor([0, last])
        return self.decode(ids[positions], positions, torch.tensor([1, 0]))["logits"][1]

    def prefill_inputs(self, prompt: int) -> Inputs:
        slot = torch.randint(self._dims["batch"][-1], ())
        return super().prefill_inputs(prompt) | {"slot": slot}

    def decode_inputs(self, batch: int) -> Inputs:  # type: ignore[override]
        """Starts a text in each of two slots, with an item for each token."""
        items, slots = torch.arange(batch), torch.randperm(self._dims["batch"][-1])
        length = min((batch + 1) // 2, self._context)
        texts = torch.stack(
            [self._texts.token_ids(max(length, 8)) for _ in range(0, batch, length)]
        )
        numbers, positions = items // length, items % length
        return {"token": texts[numbers, positions], "position": positions, "slot": slots[numbers]}

    def _request(self) -> Calls:
        """Reads a text into slot 1, and starts another in slot 0 while that one is decoded."""
        calls, started = [], itertools.count()
        for name, inputs in super()._request():
            inputs["slot"] = torch.tensor(1)
            if name == "decode":
                other = inputs | {"position": torch.tensor(next(started)), "slot": torch.tensor(0)}
                inputs = {x: torch.stack([inputs[x], other[x]]) for x in inputs}
            calls.append((name, inputs))
        return calls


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
        self._require_same_logits()
        self.source_mask.fill_(1)
        self.source_cache.clear()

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
        caches = self.kv_cache.writing_at(position, None), self.source_cache.stored()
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
