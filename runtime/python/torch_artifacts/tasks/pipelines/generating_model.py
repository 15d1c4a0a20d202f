"""Stands in for a transformers model that generates.

It is the model's own class without weights, so transformers' `generate` runs as it always does,
with beam search and with Whisper's language detection and long-form transcription. That loop runs
without a cache, and so passes whole sequences. A `Decoder` then computes only their new tokens.
"""

import dataclasses
import threading
from typing import Any

import numpy
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput

from torch_artifacts.arrays import Array
from torch_artifacts.artifact import Artifact
from torch_artifacts.errors import InputError
from torch_artifacts.tasks.decoder import Decoder
from torch_artifacts.tasks.description import Description


def generating_model(artifact: Artifact, description: Description, config: Any) -> Any:
    auto_class: Any = transformers.AutoModelForCausalLM
    if description.modality == "audio":
        auto_class = transformers.AutoModelForSpeechSeq2Seq
    elif "encode" in artifact.manifest.signature.methods:
        auto_class = transformers.AutoModelForSeq2SeqLM
    with torch.device("meta"):
        model = auto_class.from_config(config, trust_remote_code=False)
    model.__class__ = type(type(model).__name__, (_OnArtifact, type(model)), {})
    vars(model).update(artifact=artifact, _description=description, _request=threading.local())
    return model


@dataclasses.dataclass
class _Row:
    """The state of one row of the batch, such as one beam."""

    decoder: Decoder
    slot: int
    source: Array | None = None  # What its encoder has read.

    def has_read(self, source: Array | None) -> bool:
        return source is None or (
            self.source is not None and numpy.array_equal(self.source, source)
        )


class _Encoder(torch.nn.Module):
    """Passes its input on. Each row encodes it later, into that row's own state."""

    main_input_name = "input_ids"

    def forward(self, input_ids: Any = None, input_features: Any = None, **_: Any) -> Any:
        return BaseModelOutput(input_features if input_ids is None else input_ids)


class _OnArtifact:
    device, dtype = torch.device("cpu"), torch.float32
    artifact: Artifact
    generation_config: Any
    _description: Description
    _request: threading.local

    def get_encoder(self, *_: Any, **__: Any) -> _Encoder:
        return _Encoder()

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        self._request.rows = []
        try:
            base: Any = super()
            return base.generate(*args, **kwargs)
        finally:
            del self._request.rows

    def forward(
        self,
        input_ids: Any = None,
        input_features: Any = None,
        attention_mask: Any = None,
        decoder_input_ids: Any = None,
        decoder_attention_mask: Any = None,
        encoder_outputs: Any = None,
        logits_to_keep: int = 0,
        **options: Any,
    ) -> CausalLMOutput:
        if options.get("output_attentions") or options.get("output_hidden_states"):
            raise InputError(
                "the artifact returns no attention weights or hidden states. Word timestamps need "
                "them, so pass return_timestamps=True for those of segments"
            )
        if options.get("use_cache"):
            raise InputError("the artifact keeps its own KV cache, so do not pass use_cache=True")
        sources: list[Any]
        if decoder_input_ids is None:
            sequences, sources = _unpadded(input_ids, attention_mask), [None] * len(input_ids)
        else:
            sequences = _unpadded(decoder_input_ids, decoder_attention_mask)
            source = input_features if encoder_outputs is None else encoder_outputs[0]
            is_text = self._description.modality == "text"
            sources = _unpadded(source, attention_mask if is_text else None)

        free, token_lists = list(self._request.rows), [each.tolist() for each in sequences]
        rows = [self._row_for(*pair, free) for pair in zip(token_lists, sources, strict=True)]
        ends = [range(1, len(each) + 1)[-logits_to_keep:] or [0] for each in token_lists]
        logits = [
            _logits_after(rows, [x[:end] for x, end in zip(token_lists, step, strict=True)])
            for step in zip(*ends, strict=True)
        ]
        return CausalLMOutput(logits=torch.from_numpy(numpy.stack(logits, 1)))

    def _row_for(self, tokens: list[int], source: Array | None, free: list[_Row]) -> _Row:
        """Takes from `free` the row that has the most of this sequence cached, or makes a row."""
        rows: list[_Row] = self._request.rows
        if free:
            scores = [(x.has_read(source), x.decoder.cached_prefix(x.slot, tokens)) for x in free]
            row = free.pop(scores.index(max(scores)))
        elif rows and rows[-1].slot + 1 in rows[-1].decoder.slots:
            rows.append(row := _Row(rows[-1].decoder, rows[-1].slot + 1))
        else:
            assert self._description.context
            rows.append(row := _Row(Decoder(self.artifact, self._description.context), 0))
        if source is not None and not row.has_read(source):
            if twin := next((each for each in rows if each.has_read(source)), None):
                row.decoder.copy_from(twin.decoder)
            else:
                row.decoder.encode(source, self.generation_config.pad_token_id)
            row.source = source
        return row


def _logits_after(rows: list[_Row], sequences: list[list[int]]) -> list[Array]:
    """Decodes the rows that share a decoder in one call."""
    batches: dict[Decoder, dict[int, list[int]]] = {}
    for row, tokens in zip(rows, sequences, strict=True):
        batches.setdefault(row.decoder, {})[row.slot] = tokens
    logits = {decoder: decoder.logits_after(batch) for decoder, batch in batches.items()}
    return [logits[row.decoder][row.slot] for row in rows]


def _unpadded(batch: torch.Tensor, mask: torch.Tensor | None) -> list[Array]:
    rows = batch if mask is None else [x[kept.bool()] for x, kept in zip(batch, mask, strict=True)]
    return [each.numpy() for each in rows]
