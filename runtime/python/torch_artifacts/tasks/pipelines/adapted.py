"""Subclasses of transformers' pipelines that keep to an artifact's limits, and raise its errors."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import transformers
from transformers.pipelines.base import ChunkPipeline

from torch_artifacts.errors import InputError
from torch_artifacts.tasks import calls
from torch_artifacts.tasks.generation import DEFAULT_NEW_TOKENS


@contextlib.contextmanager
def input_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError, OSError) as error:
        raise InputError(f"cannot read the input: {error}") from error


class Adapted(transformers.Pipeline):
    """What all pipelines share."""

    def can_batch(self) -> bool:
        """Returns whether to pad inputs into one batch, if the caller gives a `batch_size`."""
        model: Any = self.model
        return bool(model.can_generate() or model.batch.max > 1)

    def check_model_type(self, supported_models: Any) -> None:
        """Checks nothing, since the build chose the model's class."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], list | tuple) and not args[0]:
            return []
        if not self.can_batch():
            kwargs["batch_size"] = 1
        return super().__call__(*args, **kwargs)

    def preprocess(self, *args: Any, **kwargs: Any) -> Any:
        base: Any = super()
        with input_errors():
            inputs = base.preprocess(*args, **kwargs)
            return iter(list(inputs)) if isinstance(self, ChunkPipeline) else inputs


def _as_image(image: Any) -> Any:
    """Returns a path as the string that transformers takes, and any other input as it is."""
    return os.fspath(image) if isinstance(image, os.PathLike) else image


class TextClassification(Adapted, transformers.TextClassificationPipeline):
    pass


class ImageClassification(Adapted, transformers.ImageClassificationPipeline):
    def preprocess(self, image: Any, **kwargs: Any) -> Any:
        return super().preprocess(_as_image(image), **kwargs)


class ObjectDetection(Adapted, transformers.ObjectDetectionPipeline):
    def can_batch(self) -> bool:
        return False

    def preprocess(self, image: Any, **kwargs: Any) -> Any:
        return super().preprocess(_as_image(image), **kwargs)


class TokenClassification(Adapted, transformers.TokenClassificationPipeline):
    """transformers drops the end of a long text silently. This does so only with `truncation`."""

    def _sanitize_parameters(self, truncation: bool | None = None, **kwargs: Any) -> Any:
        preprocess, forward, postprocess = super()._sanitize_parameters(**kwargs)
        return preprocess | ({"truncation": True} if truncation else {}), forward, postprocess

    def preprocess(self, sentence: Any, truncation: bool = False, **kwargs: Any) -> Any:
        chunks = super().preprocess(sentence, **kwargs)
        if not truncation and "tokenizer_params" not in kwargs:  # `stride` reads the whole text.
            tokenizer: Any = self.tokenizer
            is_split = kwargs["is_split_into_words"]
            ids = tokenizer(sentence, is_split_into_words=is_split, verbose=False)["input_ids"]
            if len(ids) > tokenizer.model_max_length:
                raise calls.too_many_tokens(len(ids), tokenizer.model_max_length)
        return chunks


class TextGeneration(Adapted, transformers.TextGenerationPipeline):
    def preprocess(self, prompt: Any, **kwargs: Any) -> Any:
        if kwargs.get("truncation") and not kwargs.get("max_length"):
            # A prompt that is cut to the whole context would leave no room for an answer.
            model: Any = self.model
            tokenizer: Any = self.tokenizer
            context = tokenizer.model_max_length
            new = kwargs.get("max_new_tokens") or model.generation_config.max_new_tokens
            room = context - (new or DEFAULT_NEW_TOKENS)
            kwargs["max_length"] = room if room > 0 else context // 2
        return super().preprocess(prompt, **kwargs)


class SpeechRecognition(Adapted, transformers.AutomaticSpeechRecognitionPipeline):
    def can_batch(self) -> bool:
        return False

    def preprocess(self, inputs: Any, **kwargs: Any) -> Any:
        from torch_artifacts.tasks.pipelines import audio

        extractor: Any = self.feature_extractor
        rate = extractor.sampling_rate
        with input_errors():
            if isinstance(inputs, str | os.PathLike):
                inputs = Path(inputs).read_bytes()
            if isinstance(inputs, bytes):
                inputs = audio.decode(inputs, rate)
            elif isinstance(inputs, dict):
                inputs, key = dict(inputs), "raw" if "raw" in inputs else "array"
                if key in inputs and (given_rate := inputs.get("sampling_rate", rate)) != rate:
                    samples = numpy.atleast_2d(inputs[key])
                    mono = samples.mean(int(numpy.argmin(samples.shape)))
                    inputs |= {key: audio.resample(mono, given_rate, rate), "sampling_rate": rate}
                    if stride := inputs.get("stride"):
                        inputs["stride"] = [round(each * rate / given_rate) for each in stride]
        chunks = list(super().preprocess(inputs, **kwargs))
        if not self.model.can_generate():
            for chunk in chunks:
                self._require_fitting(chunk[self.model.main_input_name].shape[1])
        return iter(chunks)

    def _require_fitting(self, length: int) -> None:
        model: Any = self.model
        allowed = calls.axis_range(model.artifact, "forward", 1)
        if not allowed.min <= length <= allowed.max:
            fix = "Pass chunk_length_s to split it" if length > allowed.max else "Pad it"
            raise InputError(
                f"the audio has a length of {length}, but the artifact takes {allowed.min} to "
                f"{allowed.max}. {fix}, or widen the model's `dims`"
            )
