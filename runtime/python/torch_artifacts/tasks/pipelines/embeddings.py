"""The pipeline that gives one vector for each text or image."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.image_utils import load_image

from torch_artifacts.arrays import Array
from torch_artifacts.errors import InputError
from torch_artifacts.tasks import calls
from torch_artifacts.tasks.pipelines.adapted import input_errors
from torch_artifacts.tasks.pipelines.forward_model import ForwardModel


class Embeddings:
    def __init__(self, model: ForwardModel, processor: Any, settings: Mapping[str, Any]) -> None:
        self.model, self._processor, self._settings = model, processor, settings

    def __call__(self, inputs: Any, *, batch_size: int | None = None, **options: Any) -> Array:
        """Returns a vector for one input, or a matrix with a row for each input in a list."""
        is_one = isinstance(inputs, str | bytes | dict) or not isinstance(inputs, Iterable)
        items = [inputs] if is_one else list(inputs)
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        (output,) = self.model.artifact.method("forward").signature.outputs
        vectors = numpy.empty((len(items), *output.shape_at({"batch": 1})[1:]), numpy.float32)
        if self.model.input_modalities == "text":
            size = min(batch_size or self.model.batch.max, self.model.batch.max)
            self._embed_texts(items, vectors, size, **options)
        else:
            self._embed_images(items, vectors, **options)
        return vectors[0] if is_one else vectors

    def _embed_texts(
        self,
        texts: list[Any],
        vectors: Array,
        batch_size: int,
        truncation: bool = False,
        prompt_name: str | None = None,
    ) -> None:
        for text in texts:
            if not isinstance(text, str):
                raise InputError(f"each input must be a str, but one is a {type(text).__name__}")
        prompts, name = self._settings["prompts"], prompt_name or self._settings["default_prompt"]
        if name and name not in prompts:
            raise InputError(f"there is no prompt '{name}'; the model has {list(prompts)}")
        texts = [(prompts.get(name, "") + text).strip() for text in texts]
        texts = [text.lower() for text in texts] if self._settings["lower_case"] else texts
        tokenizer = self._processor
        with input_errors():
            encoded = [tokenizer(text, truncation=truncation, verbose=False) for text in texts]
        lengths = [len(each["input_ids"]) for each in encoded]
        if (longest := max(lengths, default=0)) > tokenizer.model_max_length:
            raise calls.too_many_tokens(longest, tokenizer.model_max_length)
        if 0 in lengths:
            raise InputError("an input has no tokens")
        # Texts of a similar length share a batch, so that little of it is padding.
        order = numpy.argsort(lengths, kind="stable")
        fill = {"input_ids": tokenizer.pad_token_id or 0}
        for start in range(0, len(order), batch_size):
            rows = order[start : start + batch_size]
            batch = {
                name: pad_sequence(
                    [torch.tensor(encoded[row][name]) for row in rows], True, fill.get(name, 0)
                )
                for name in encoded[0]
            }
            vectors[rows] = self.model(**batch)["embeddings"].numpy()

    def _embed_images(self, images: list[Any], vectors: Array) -> None:
        for row, image in enumerate(images):
            with input_errors():
                loaded = load_image(os.fspath(image) if isinstance(image, os.PathLike) else image)
                inputs = self._processor(images=loaded, return_tensors="pt")
            vectors[row] = self.model(**inputs)["embeddings"][0].numpy()
