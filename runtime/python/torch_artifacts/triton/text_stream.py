"""Turns a request into a generator's prompt, and its new tokens into responses."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy
import triton_python_backend_utils as triton
from transformers.utils.chat_template_utils import Chat

import torch_artifacts
from torch_artifacts.errors import InputError
from torch_artifacts.tasks import generation
from torch_artifacts.tasks.description import Description
from torch_artifacts.triton import requests
from torch_artifacts.triton.scheduler import Scheduler

_FLAGS = ("chat", "do_sample", "stream", "truncation")
_INTEGERS = ("eos_token_id", "max_new_tokens", "min_new_tokens", "no_repeat_ngram_size", "seed")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(_FLAGS, (bool,)),
    **dict.fromkeys([*_INTEGERS, "top_k"], (int,)),
    **dict.fromkeys(["min_p", "repetition_penalty", "temperature", "top_p"], (int, float)),
    **dict.fromkeys(["src_lang", "tgt_lang"], (str,)),
}


class TextStreams:
    def __init__(self, artifact: torch_artifacts.Artifact, most_sequences: int) -> None:
        self._artifact, self._pipeline = artifact, torch_artifacts.pipeline(artifact)
        self._description = Description.of(artifact.assets)
        self._scheduler = Scheduler(artifact, most_sequences)

    def execute(self, batch: Sequence[Any]) -> None:
        for request in batch:
            sender = request.get_response_sender()
            try:
                self._scheduler.add(self._stream(request, sender))
            except Exception as error:
                _finish(sender, requests.failure(error))

    def close(self) -> None:
        self._scheduler.close()

    def _stream(self, request: Any, sender: Any) -> "_Stream":
        options = requests.parameters(request, _TYPES)
        for name, value in options.items():
            if type(value) not in _TYPES[name]:
                raise InputError(
                    f"{name} must be of type {_TYPES[name][-1].__name__}, got {value!r}"
                )
        given = {each.name(): each.as_numpy() for each in request.inputs()}
        texts = list(map(requests.text, given["text_input"]))
        system = list(map(requests.text, given.get("system", ())))
        is_streamed = options.pop("stream", False)
        ids, options = self._prompt(texts, system, **options)
        # Beam search cannot stream.
        sequence = generation.sequence_for(self._artifact, ids, **options | {"num_beams": 1})
        return _Stream(sequence, sender, self._pipeline.tokenizer, is_streamed)

    def _prompt(
        self,
        texts: list[str],
        system: list[str],
        chat: bool = False,
        truncation: bool = False,
        **options: Any,
    ) -> tuple[Any, dict[str, Any]]:
        """Returns the token ids that the pipeline would read, and the options for generating."""
        pipeline, is_decoder_only = self._pipeline, self._description.task == "text-generation"
        if chat and not (is_decoder_only and pipeline.tokenizer.chat_template):
            raise InputError("this model has no chat template. Leave out `chat`")
        if len(texts) % 2 == 0 or (not chat and len(texts + system) > 1):
            raise InputError(
                "text_input must be one text. With `chat`, it may be the turns of the user and the "
                "assistant, ending with the user's, and there may be a `system`"
            )
        if not is_decoder_only:
            languages = {name: options.pop(name, None) for name in ("src_lang", "tgt_lang")}
            inputs = pipeline.preprocess(texts[0], truncation=truncation, **languages)
            defaults = pipeline.generation_settings(inputs, **languages)
            known = {name: defaults[name] for name in defaults.keys() & generation.SETTINGS}
            return inputs["input_ids"], known | options
        turns = [("system", each) for each in system]
        turns += [(("user", "assistant")[n % 2], each) for n, each in enumerate(texts)]
        messages: Any = [{"role": role, "content": text} for role, text in turns]
        limits = {"truncation": truncation, "max_new_tokens": options.get("max_new_tokens")}
        return pipeline.preprocess(Chat(messages) if chat else texts[0], **limits)[
            "input_ids"
        ], options


class _Stream:
    """One request. The scheduler calls its methods."""

    def __init__(
        self, sequence: generation.TokenSequence, sender: Any, tokenizer: Any, is_streamed: bool
    ) -> None:
        self.sequence, self._sender, self._is_streamed = sequence, sender, is_streamed
        self._decode = functools.partial(
            tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        # A token's text can depend on the tokens before it, as with a leading space.
        self._start, self._sent = 0, sequence.prompt_length

    def is_cancelled(self) -> bool:
        return bool(self._sender.is_cancelled())

    def send(self, finish_reason: str) -> None:
        """Sends the new tokens. The reason is empty unless they are the last."""
        if not (finish_reason or self._is_streamed):
            return
        tokens = self.sequence.tokens
        before, text = (self._decode(tokens[self._start : x]) for x in (self._sent, None))
        if not finish_reason and (text == before or text.endswith("\N{REPLACEMENT CHARACTER}")):
            return  # The next token may complete a character.
        outputs = {
            "text_output": [text[len(before) :]],
            "output_ids": numpy.array(tokens[self._sent :], numpy.int64),
        }
        self._start, self._sent = self._sent, len(tokens)
        if finish_reason:
            _finish(self._sender, requests.response(outputs | {"finish_reason": [finish_reason]}))
        else:
            self._sender.send(requests.response(outputs))

    def fail(self, error: Exception) -> None:
        # If sending was what failed, it fails again, and that must not end the scheduler's thread.
        with contextlib.suppress(triton.TritonModelException):
            _finish(self._sender, requests.failure(error))


def _finish(sender: Any, response: Any) -> None:
    sender.send(response, flags=triton.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
