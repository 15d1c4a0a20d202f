"""The loop behind `Artifact.generate` and `Artifact.generate_batch`."""

import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.tasks import sampling
from torch_artifacts.tasks.decoder import Decoder, require_room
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
    **options: Any,
) -> Iterator[int]:
    given = input_features if _description_of(artifact).modality == "audio" else input_ids
    sequence = sequence_for(artifact, given, **options)
    pairs = _started(artifact, [sequence])

    def new_tokens() -> Iterator[int]:
        yield from (token for _, token in pairs)
        if sequence.finish_reason == "length" and len(sequence.tokens) < sequence.end:
            require_room(sequence.tokens, sequence.context)

    return new_tokens()


def generate_batch(
    artifact: "Artifact", /, inputs: Iterable[Any], *, seed: int | None = None, **options: Any
) -> Iterator[tuple[int, int]]:
    seeds = itertools.repeat(None) if _checked(seed) is None else itertools.count(seed or 0)
    sequences = [
        sequence_for(artifact, each, seed=own and own % 2**32, **options)
        for each, own in zip(inputs, seeds, strict=False)
    ]
    return _started(artifact, sequences)


def _started(artifact: "Artifact", sequences: "list[TokenSequence]") -> Iterator[tuple[int, int]]:
    """Reads the first prompts at once, so that their errors come from the call itself."""
    pairs = _new_tokens(Decoder(artifact, _description_of(artifact).context or 0), sequences)
    return itertools.chain(list(itertools.islice(pairs, 1)), pairs)


@dataclasses.dataclass
class TokenSequence:
    """A prompt, with the tokens that have been generated after it."""

    source: Array | None  # What the encoder reads, if there is one.
    tokens: list[int]
    prompt_length: int
    end: int  # Its greatest length.
    context: int  # How many tokens the KV cache holds. The last token need not be among them.
    settings: sampling.Settings
    random: numpy.random.RandomState

    @property
    def finish_reason(self) -> str:
        """Returns "stop" after an end token, "length" at a limit, and "" before either."""
        if len(self.tokens) > self.prompt_length and self.tokens[-1] in self.settings.eos_token_id:
            return "stop"
        return "length" if len(self.tokens) >= min(self.end, self.context + 1) else ""

    def encode_with(self, decoder: Decoder) -> None:
        if self.source is not None:
            decoder.encode(self.source, self.settings.pad_token_id)

    def add_token(self, logits: Array) -> int:
        tokens, is_last = self.tokens, len(self.tokens) == self.end - 1
        scores = sampling.constrained(logits, tokens, self.prompt_length, is_last, self.settings)
        tokens.append(sampling.pick(scores, self.settings, self.random))
        return tokens[-1]


def sequence_for(
    artifact: "Artifact",
    given: Any,
    /,
    *,
    decoder_input_ids: Any = None,
    seed: int | None = None,
    **overrides: Any,
) -> TokenSequence:
    """Returns the sequence for token ids or audio features, or raises InputError."""
    description = _description_of(artifact)
    settings = _settings(description.generation, overrides)
    source, prompt = _source_and_prompt(artifact, description, given, decoder_input_ids, settings)
    end = len(prompt) + _most_new_tokens(prompt, settings)
    require_room(prompt, context := description.context or 0)
    random = numpy.random.RandomState(_checked(seed))
    return TokenSequence(source, prompt, len(prompt), end, context, settings, random)


def _description_of(artifact: "Artifact") -> Description:
    description = Description.of(artifact.assets)
    if not description.context:
        raise InputError(f"this artifact is for {description.task}, and does not generate")
    return description


def _checked(seed: Any) -> int | None:
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= int(seed) < 2**32):
        raise InputError(f"seed must be an integer from 0 to 2**32 - 1, got {seed!r}")
    return None if seed is None else int(seed)


def _new_tokens(decoder: Decoder, sequences: list[TokenSequence]) -> Iterator[tuple[int, int]]:
    """Decodes a sequence in each slot. When one ends, the next that waits takes its slot."""
    waiting = (index for index, each in enumerate(sequences) if not each.finish_reason)
    running: dict[int, int] = {}  # The index of each slot's sequence.
    while True:
        for slot, new in zip([x for x in decoder.slots if x not in running], waiting, strict=False):
            running[slot] = new
            sequences[new].encode_with(decoder)
        if not running:
            return
        logits = decoder.logits_after({slot: sequences[x].tokens for slot, x in running.items()})
        for slot, index in sorted(running.items()):
            yield index, sequences[index].add_token(logits[slot])
            if sequences[index].finish_reason:
                del running[slot]


def _source_and_prompt(
    artifact: "Artifact",
    description: Description,
    given: Any,
    decoder_input_ids: Any,
    settings: sampling.Settings,
) -> tuple[Array | None, list[int]]:
    """Returns the input of the encoder, if there is one, and the tokens that the decoder reads."""
    if description.modality == "audio":
        if given is None or decoder_input_ids is None:
            raise InputError(
                "a speech model needs input_features, and its start, language and task tokens in "
                "decoder_input_ids"
            )
        source = numpy.asarray(given)
        source = source[0] if source.shape[:-2] == (1,) else source
    elif "encode" in artifact.manifest.signature.methods:
        source = numpy.array(_token_ids("input_ids", given), numpy.int64)
    elif decoder_input_ids is not None:
        raise InputError("decoder_input_ids is for a model with an encoder. Use input_ids")
    else:
        return None, _token_ids("input_ids", given)
    ids = [] if decoder_input_ids is None else _token_ids("decoder_input_ids", decoder_input_ids)
    start = [x for x in [settings.decoder_start_token_id] if x is not None and x not in ids[:1]]
    return source, start + ids


def _most_new_tokens(prompt: list[int], settings: sampling.Settings) -> int:
    if settings.max_new_tokens is not None:
        return settings.max_new_tokens
    if settings.max_length is None:
        return DEFAULT_NEW_TOKENS
    if settings.max_length <= len(prompt):
        raise InputError(
            f"the prompt has {len(prompt)} tokens, and max_length is {settings.max_length}. "
            "Pass max_new_tokens"
        )
    return settings.max_length - len(prompt)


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
