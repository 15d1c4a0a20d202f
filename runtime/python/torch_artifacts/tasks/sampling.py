"""Picks the next token from the logits, by the rules of transformers' generation config.

runtime/cc/torch_artifacts/sampling.cc does the same, so that a seed gives the same tokens in C++.
"""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import numpy

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields have the names and meanings that they have in transformers."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    eos_token_id: Sequence[int] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()

    def __post_init__(self) -> None:
        lengths = "max_new_tokens", "max_length", "min_new_tokens", "min_length"
        for name in (*lengths, "top_k", "no_repeat_ngram_size"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= 0):
                raise InputError(f"{name} must be an integer from 0, got {value!r}")
        if self.do_sample and not 0 < self.temperature < math.inf:
            raise InputError("temperature must be above 0. For greedy search, pass do_sample=False")
        if not (0 <= self.top_p <= 1 and 0 <= self.min_p <= 1):
            raise InputError("top_p and min_p must be between 0 and 1")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError("repetition_penalty must be above 0")
        if self.num_beams != 1:
            raise InputError(
                f"num_beams is {self.num_beams}, but beam search cannot stream. Pass num_beams=1, "
                "or use torch_artifacts.pipeline"
            )


def constrained(
    logits: Array, tokens: Sequence[int], prompt_length: int, is_last: bool, settings: Settings
) -> Array:
    """Returns the scores of the next token, after penalties, bans and forced tokens."""
    scores, length = logits.astype(numpy.float32), len(tokens)
    if (penalty := settings.repetition_penalty) != 1:
        seen = [each for each in tokens if each < len(scores)]
        scores[seen] = numpy.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)

    sequences = [x for x in settings.bad_words_ids if len(x) > 1 or {*x} - {*settings.eos_token_id}]
    if size := settings.no_repeat_ngram_size:
        sequences += [tokens[start : start + size] for start in range(length - size + 1)]
    # A token is banned if it would complete one of these sequences.
    banned = [x[-1] for x in sequences if list(x[:-1]) == list(tokens[length - len(x) + 1 :])]
    least = settings.min_new_tokens
    if length < (settings.min_length if least is None else prompt_length + least):
        banned += settings.eos_token_id
    _set(scores, banned, -numpy.inf)

    forced = [x for x in [settings.forced_bos_token_id] if x is not None and length == 1]
    if forced := list(settings.forced_eos_token_id if is_last else ()) or forced:
        scores[:] = -numpy.inf
        _set(scores, forced, 0)
    _set(scores, settings.suppress_tokens, -numpy.inf)
    if length == prompt_length + (prompt_length == 1 and settings.forced_bos_token_id is not None):
        _set(scores, settings.begin_suppress_tokens, -numpy.inf)
    return scores


def _set(scores: Array, tokens: Sequence[int], value: float) -> None:
    scores[[each for each in tokens if 0 <= each < len(scores)]] = value


def pick(scores: Array, settings: Settings, random: numpy.random.RandomState) -> int:
    """Returns the best token, or one that is drawn with temperature, top-k, top-p and min-p."""
    best = int(scores.argmax())
    if not numpy.isfinite(scores[best]):
        raise InputError("no token can follow: the settings ban all, or the logits are not finite")
    if not settings.do_sample:
        return best
    least = -numpy.inf
    if 0 < settings.top_k < len(scores):
        least = numpy.partition(scores, -settings.top_k)[-settings.top_k]
    tokens = numpy.flatnonzero(scores >= least)
    tokens = tokens[numpy.argsort(-scores[tokens], kind="stable")]
    # The best token has weight 1, so min_p applies to the weights as they are.
    weights = numpy.exp((scores[tokens].astype(float) - scores[best]) / settings.temperature)
    totals = weights.cumsum()
    nucleus = int(numpy.searchsorted(totals, settings.top_p * totals[-1])) + 1
    count = min(nucleus, int((weights >= settings.min_p).sum()))
    return int(tokens[numpy.searchsorted(totals, random.random_sample() * totals[count - 1])])
