"""The loop behind `Artifact.generate`."""

import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy

from torch_artifacts.errors import InputError
from torch_artifacts.tasks import sampling
from torch_artifacts.tasks.decoder import Decoder
from torch_artifacts.tasks.description import Description

if TYPE_CHECKING:
    from torch_artifacts.artifact import Artifact

DEFAULT_NEW_TOKENS = 256  # As in transformers' pipelines.
SETTINGS = [each.name for each in dataclasses.fields(sampling.Settings)]


def generate(
    artifact: "Artifact",
    /,
    input_ids: Any = None,
    *,
    input_features: Any = None,
    decoder_input_ids: Any = None,
    seed: int | None = None,
    **overrides: Any,
) -> Iterator[int]:
    """Checks the request and reads the prompt at once, and then yields each new token."""
    description = Description.of(artifact.assets)
    if not description.context:
        raise InputError(f"this artifact is for {description.task}, and does not generate")
    settings = _settings(description.generation, overrides)
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**32):
        raise InputError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r}")
    decoder = Decoder(artifact, description.context)
    if description.modality == "audio":
        if input_features is None or decoder_input_ids is None:
            raise InputError(
                "a speech model needs input_features, and its start, language and task tokens in "
                "decoder_input_ids"
            )
        features = numpy.asarray(input_features)
        decoder.encode(features[0] if features.shape[:-2] == (1,) else features, None)
    elif "encode" in artifact.manifest.signature.methods:
        source = numpy.array(_token_ids("input_ids", input_ids), numpy.int64)
        decoder.encode(source, settings.pad_token_id)
    elif decoder_input_ids is not None:
        raise InputError("decoder_input_ids is for a model with an encoder. Use input_ids")
    else:
        return _start(decoder, _token_ids("input_ids", input_ids), settings, seed)
    given = [] if decoder_input_ids is None else _token_ids("decoder_input_ids", decoder_input_ids)
    start = [x for x in [settings.decoder_start_token_id] if x is not None and x not in given[:1]]
    return _start(decoder, start + given, settings, seed)


def _start(
    decoder: Decoder, prompt: list[int], settings: sampling.Settings, seed: int | None
) -> Iterator[int]:
    count = settings.max_new_tokens
    if count is None and settings.max_length is not None:
        count = settings.max_length - len(prompt)
        if count < 1:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, and max_length is {settings.max_length}. "
                "Pass max_new_tokens"
            )
    end = len(prompt) + (DEFAULT_NEW_TOKENS if count is None else count)
    first_logits, random = decoder.logits_after(prompt), numpy.random.RandomState(seed)

    def new_tokens() -> Iterator[int]:
        tokens = list(prompt)
        while len(tokens) < end:
            logits = decoder.logits_after(tokens) if len(tokens) > len(prompt) else first_logits
            is_last = len(tokens) == end - 1
            scores = sampling.constrained(logits, tokens, len(prompt), is_last, settings)
            tokens.append(sampling.pick(scores, settings, random))
            yield tokens[-1]
            if tokens[-1] in settings.eos_token_id:
                return

    return new_tokens()


def _settings(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> sampling.Settings:
    given = {**config, **overrides}
    if "max_length" in overrides and "max_new_tokens" not in overrides:
        given["max_new_tokens"] = None
    if overrides.get("top_k", 0) is None:  # As in transformers, this turns it off.
        given["top_k"] = 0
    given = {name: value for name, value in given.items() if value is not None}
    for name in given.keys() - SETTINGS:
        origin = "was passed" if name in overrides else "is in the model's generation config"
        raise InputError(
            f"{name} {origin}, but generate knows only seed, {', '.join(SETTINGS)}. "
            "torch_artifacts.pipeline takes all that transformers does"
        )
    for name in given.keys() & {"eos_token_id", "forced_eos_token_id"}:
        given[name] = numpy.ravel(given[name]).tolist()
    return sampling.Settings(**given)


def _token_ids(name: str, given: Any) -> list[int]:
    """Returns one sequence's ids, given a list, an array or a tensor, with or without a batch."""
    ids = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(ids, list | tuple) and len(ids) == 1 and isinstance(ids[0], list | tuple):
        ids = ids[0]
    if not isinstance(ids, list | tuple) or not all(
        isinstance(each, numbers.Integral) and 0 <= int(each) < 2**63 for each in ids
    ):
        raise InputError(
            f"{name} must be the token ids of one sequence. For text, use torch_artifacts.pipeline"
        )
    return list(map(int, ids))
