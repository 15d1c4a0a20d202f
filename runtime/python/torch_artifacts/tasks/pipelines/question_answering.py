"""The pipeline for extractive question answering, which transformers dropped in version 5."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy

from torch_artifacts.errors import InputError
from torch_artifacts.tasks.pipelines.forward_model import ForwardModel

_WINDOW_TOKENS = 384  # The length that SQuAD models are trained on.


@dataclasses.dataclass(frozen=True)
class _Options:
    top_k: int = 1
    max_answer_len: int = 15
    max_seq_len: int = _WINDOW_TOKENS
    doc_stride: int = 128  # How many tokens neighbouring windows share.
    handle_impossible_answer: bool = False
    truncation: bool = False  # Whether to read only the first window.


class QuestionAnswering:
    def __init__(self, model: ForwardModel, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer

    def __call__(
        self, inputs: Any = None, /, *, question: Any = None, context: Any = None, **given: Any
    ) -> Any:
        """Returns `{"score", "start", "end", "answer"}`, or a list of them for several questions.

        It takes `question` and `context`, a dict of them, or a list of such dicts.
        """
        options = _Options(**given)
        if options.top_k < 1 or options.max_answer_len < 1:
            raise InputError("top_k and max_answer_len must be at least 1")
        if inputs is None and isinstance(question, list):
            contexts = context if isinstance(context, list) else [context] * len(question)
            if len(contexts) != len(question):
                raise InputError("there must be one context, or one for each question")
            inputs = [
                {"question": x, "context": y} for x, y in zip(question, contexts, strict=True)
            ]
        elif inputs is None:
            inputs = {"question": question, "context": context}
        if isinstance(inputs, list):
            return [self._answer(each, options) for each in inputs]
        return self._answer(inputs, options)

    def _answer(self, item: Any, options: _Options) -> Any:
        texts = [item.get(x) for x in ("question", "context")] if isinstance(item, Mapping) else [0]
        if not all(isinstance(each, str) and each.strip() for each in texts):
            raise InputError("each input needs a `question` and a `context` that hold text")
        best: dict[tuple[int, int], float] = {}
        no_answer = 1.0
        for window, in_context in self._windows(item["question"], item["context"], options):
            starts, ends, no_answer_here = self._probabilities(window, in_context)
            no_answer = min(no_answer, no_answer_here)
            # scores[i, j] is for the span from token i to token j.
            scores = numpy.tril(numpy.triu(numpy.outer(starts, ends)), options.max_answer_len - 1)
            for flat in numpy.argsort(-scores, axis=None)[: 2 * options.top_k + 10]:
                first, last = divmod(int(flat), len(ends))
                if scores[first, last] > 0:
                    span = _whole_word(window, first)[0], _whole_word(window, last)[1]
                    best[span] = max(best.get(span, 0), float(scores[first, last]))
        if options.handle_impossible_answer or not best:
            best[0, 0] = no_answer
        answers = [
            {"score": score, "start": start, "end": end, "answer": item["context"][start:end]}
            for (start, end), score in sorted(best.items(), key=lambda x: -x[1])[: options.top_k]
        ]
        return answers[0] if options.top_k == 1 else answers

    def _windows(self, question: str, context: str, options: _Options) -> Iterator[tuple[Any, Any]]:
        """Yields the question with each part of the context, and a mask of the context's tokens."""
        tokenizer = self.tokenizer
        length = min(options.max_seq_len, tokenizer.model_max_length)
        asked = len(tokenizer(question, add_special_tokens=False, verbose=False)["input_ids"])
        room = length - asked - tokenizer.num_special_tokens_to_add(pair=True)
        if room < 1:
            raise InputError(
                f"the question has {asked} tokens, which leaves no room for the context in "
                f"{length}. Shorten it, or raise max_seq_len and `tokens` in the model's `dims`"
            )
        side = int(tokenizer.padding_side == "right")  # XLNet has the context first.
        encoded = tokenizer(
            *((question, context) if side else (context, question)),
            truncation="only_second" if side else "only_first",
            max_length=length,
            stride=options.doc_stride if options.doc_stride < room else room // 2,
            return_overflowing_tokens=True,
        )
        for window in encoded.encodings[: 1 if options.truncation else None]:
            yield window, numpy.array([each == side for each in window.sequence_ids])

    def _probabilities(self, window: Any, in_context: Any) -> tuple[Any, Any, float]:
        """Returns how likely each token is to start and to end the answer, and that none does."""
        outputs = self.model(
            input_ids=[window.ids],
            attention_mask=[window.attention_mask],
            token_type_ids=[window.type_ids],
        )
        # A model points at the CLS token to say that there is no answer.
        is_cls = numpy.array(window.ids) == self.tokenizer.cls_token_id
        allowed = numpy.where(in_context | is_cls, 0, -1e4).astype(numpy.float32)
        starts, ends = (
            (outputs[name][0] + outputs[name].new_tensor(allowed)).softmax(0).numpy()
            for name in ("start_logits", "end_logits")
        )
        return starts * in_context, ends * in_context, float(starts[is_cls] @ ends[is_cls])


def _whole_word(window: Any, token: int) -> tuple[int, int]:
    """Returns where in the context the word that holds the token starts and ends."""
    word = window.word_to_chars(window.word_ids[token], window.sequence_ids[token])
    start, end = word or window.offsets[token]
    return start, end
