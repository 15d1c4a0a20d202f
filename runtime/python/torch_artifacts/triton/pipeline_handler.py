"""Runs a Hugging Face pipeline on text, or on the bytes of image or sound files."""

import io
import json
from collections.abc import Hashable, Sequence
from typing import Any

import numpy
from PIL import Image

import torch_artifacts
from torch_artifacts.errors import InputError
from torch_artifacts.tasks.description import Description
from torch_artifacts.tasks.pipelines.adapted import input_errors
from torch_artifacts.triton import requests
from torch_artifacts.triton.handler import Handler

# The keywords of each task's pipeline that a request may set.
_PARAMETERS = {
    "automatic-speech-recognition": ["chunk_length_s", "language", "return_timestamps", "task"],
    "feature-extraction": ["prompt_name", "truncation"],
    "image-classification": ["function_to_apply", "top_k"],
    "object-detection": ["threshold"],
    "question-answering": ["handle_impossible_answer", "max_answer_len", "top_k", "truncation"],
    "text-classification": ["function_to_apply", "top_k", "truncation"],
    "token-classification": ["aggregation_strategy", "stride", "truncation"],
}
_IMAGE_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "TIFF", "WEBP")  # Some others start a program.
_MOST_PIXELS = 2**26
_MOST_FILE_BYTES = 2**26


class PipelineHandler(Handler):
    def __init__(self, artifact: torch_artifacts.Artifact) -> None:
        self._task = Description.of(artifact.assets).task
        self._pipeline = torch_artifacts.pipeline(artifact)

    def read(self, request: Any) -> tuple[Hashable, Any]:
        options = requests.parameters(request, _PARAMETERS.get(self._task, ()))
        columns = {
            each.name(): [_decoded(each.name(), x) for x in each.as_numpy().flat]
            for each in request.inputs()
        }
        # A pipeline takes a pair of texts as a dict.
        items = [dict(zip(columns, x, strict=True)) for x in zip(*columns.values(), strict=True)]
        key = frozenset(columns), frozenset(options.items())
        return key, items if len(columns) > 1 else next(iter(columns.values()))

    def run(self, key: Any, contents: Sequence[Any]) -> list[dict[str, Any]]:
        items, options = [item for each in contents for item in each], dict(key[1])
        starts = numpy.cumsum([len(each) for each in contents[:-1]], dtype=int)
        with input_errors():  # The pipeline checks the values of its keywords.
            if self._task.endswith("feature-extraction"):
                vectors = self._pipeline(items, **options)
                return [{"embeddings": each} for each in numpy.split(vectors, starts)]
            if self._task in ("image-classification", "text-classification"):
                answers = self._pipeline(items, batch_size=len(items), **options)
            else:
                answers = [self._answer_one(item, options) for item in items]
        texts = [[json.dumps(x, ensure_ascii=False, default=lambda x: x.tolist())] for x in answers]
        return [{"result": each} for each in numpy.split(numpy.array(texts, object), starts)]

    def _answer_one(self, item: Any, options: dict[str, Any]) -> Any:
        generation = {x: options[x] for x in ("language", "task") if x in options}
        others = {name: value for name, value in options.items() if name not in generation}
        return self._pipeline(
            item, **others | ({"generate_kwargs": generation} if generation else {})
        )


def _decoded(name: str, content: bytes) -> Any:
    """Returns what the pipeline takes. Given a string, it would open that path or URL."""
    if name not in ("audio", "image"):
        return requests.text(content)
    if len(content) > _MOST_FILE_BYTES:
        raise InputError(f"a file may have at most {_MOST_FILE_BYTES} bytes, got {len(content)}")
    if name == "audio":
        return content
    try:
        image = Image.open(io.BytesIO(content), formats=_IMAGE_FORMATS)
        if image.width * image.height > _MOST_PIXELS:
            raise ValueError(f"it has more than {_MOST_PIXELS} pixels")
        image.load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(
            f"cannot read the image, which must be one of {', '.join(_IMAGE_FORMATS)}: {error}"
        ) from None
    return image
