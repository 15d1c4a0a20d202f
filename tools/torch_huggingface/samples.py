"""Makes example inputs of any size from real text, photographs or speech."""

import inspect
import math
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import PIL.Image
import PIL.ImageOps
import torch

from torch_artifacts.tasks.pipelines import audio
from torch_exporter.errors import ExportError, while_doing
from torch_huggingface.repository import Repository
from torch_huggingface.tasks import Task

Inputs = dict[str, torch.Tensor]
_BUILT_IN = {"text": "*.txt", "image": "*.jpg", "audio": "*.flac"}


def for_model(
    repository: Repository, task: Task, model: Any, files: Sequence[Path]
) -> "Texts | Media":
    """Returns the samples in `files`, or else our own, as inputs of the model or of its encoder."""
    reader = model.get_encoder() if task.generates and task.name != "text-generation" else model
    accepted = list(inspect.signature(reader.forward).parameters)
    if task.generates:  # `generate` has only token ids to give.
        accepted = [name for name in accepted if name != "token_type_ids"]
    kind: Any = {"text": Texts, "image": Images, "audio": Sounds}[task.modality]
    processor = repository.processor(task.modality)
    with while_doing(f"making inputs from samples of {task.modality}"):
        made: Texts | Media = kind(processor, files or _built_in(task.modality), accepted)
    return made


def transcripts(repository: Repository) -> "Texts":
    """Returns text for the decoder of a speech model."""
    return Texts(repository.processor("text"), _built_in("text"), ["input_ids"])


def _built_in(modality: str) -> list[Path]:
    return sorted(Path(__file__).with_name("samples").glob(_BUILT_IN[modality]))


class Texts:
    def __init__(self, tokenizer: Any, files: Sequence[Path], accepted: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        lines = (x for file in files for x in file.read_text(encoding="utf-8-sig").splitlines())
        self._lines = [line for line in lines if line.strip()]
        if not self._lines:
            raise ExportError("`samples` holds no text.")
        self.count = len(self._lines)
        self.names = [name for name in accepted if name in tokenizer(self._lines[0])]

    def token_ids(self, count: int) -> torch.Tensor:
        """Returns that many tokens of running text."""
        return self._row(count, is_pair=False)["input_ids"]

    def batch(self, sizes: Mapping[str, int]) -> Inputs:
        """Returns a batch whose first text has the full length. The others are padded."""
        tokens, count = sizes["tokens"], sizes.get("batch", 1)
        lengths = [tokens, *(random.randint(min(3, tokens), tokens) for _ in range(count - 1))]
        # Every other row is a pair of texts, for the model to tell apart.
        rows = [self._row(x, is_pair=x > 8 and row % 2 == 1) for row, x in enumerate(lengths)]
        fill = {"input_ids": self._tokenizer.pad_token_id or 0}
        pad = torch.nn.utils.rnn.pad_sequence
        return {x: pad([row[x] for row in rows], True, fill.get(x, 0)) for x in self.names}

    def _row(self, length: int, is_pair: bool) -> Inputs:
        texts = [self._text(length) for _ in range(1 + is_pair)]
        # The tokenizer cannot cut to fewer tokens than the special ones that it adds.
        row = self._tokenizer(*texts, truncation=True, max_length=max(length, 8))
        return {name: torch.tensor(values[:length]) for name, values in row.items()}

    def _text(self, tokens: int) -> str:
        """Returns text from a random line on, of at least that many tokens."""
        start, count = random.randrange(self.count), 1
        while True:
            text = " ".join(self._lines[(start + x) % self.count] for x in range(count))
            if len(self._tokenizer.tokenize(text)) >= tokens or count > tokens * self.count:
                return text
            count *= 2


class Media:
    """Images or sounds. Probing the processor shows which axes vary, and how far."""

    def __init__(self, processor: Any, files: Sequence[Path], accepted: Sequence[str]) -> None:
        self._processor, self._files, self.count = processor, files, len(files)
        self._processed: dict[Path, Inputs] = {}
        self.names = [name for name in accepted if name in self._sample(files[0])]
        probes = [self._process(each) for each in self._probes()]
        self.dims: dict[str, tuple[int, int, int]] = {}
        self._dim_of_axis: dict[tuple[str, int], str] = {}
        dim_of_lengths: dict[tuple[int, ...], str] = {}
        for name in self.names:
            for axis in range(1, probes[0][name].dim()):
                lengths = tuple(each[name].shape[axis] for each in probes)
                if len(set(lengths)) > 1:
                    dim = dim_of_lengths.setdefault(lengths, self._dim_name(name, axis))
                    self._dim_of_axis[name, axis] = dim
                    self.dims[dim] = min(lengths), lengths[0], max(lengths)

    def batch(self, sizes: Mapping[str, int]) -> Inputs:
        """Returns random samples, cropped or repeated to these sizes."""
        rows = [self._row(sizes) for _ in range(sizes.get("batch", 1))]
        return {name: torch.cat([row[name] for row in rows]) for name in self.names}

    def _row(self, sizes: Mapping[str, int]) -> Inputs:
        row, start = dict(self._sample(random.choice(self._files))), random.random()
        for (name, axis), dim in self._dim_of_axis.items():
            length = row[name].shape[axis]
            offset = math.floor(start * max(length - sizes[dim], 0))
            row[name] = row[name].index_select(axis, (torch.arange(sizes[dim]) + offset) % length)
        # A small shift keeps two draws of one sample from being equal.
        main = self.names[0]
        return row | {main: row[main].roll(random.randrange(16), -1)}

    def _sample(self, file: Path) -> Inputs:
        if file not in self._processed:
            with while_doing(f"reading {file.name} in `samples`"):
                self._processed[file] = self._process(self._read(file))
        return self._processed[file]

    def _read(self, file: Path) -> Any:
        raise NotImplementedError

    def _process(self, item: Any) -> Inputs:
        raise NotImplementedError

    def _probes(self) -> list[Any]:
        """Returns a typical input, and then extreme ones."""
        raise NotImplementedError

    def _dim_name(self, name: str, axis: int) -> str:
        raise NotImplementedError


class Images(Media):
    def _read(self, file: Path) -> Any:
        with PIL.Image.open(file) as image:
            return PIL.ImageOps.exif_transpose(image).convert("RGB")

    def _process(self, item: Any) -> Inputs:
        return dict(self._processor(images=item, return_tensors="pt"))

    def _probes(self) -> list[Any]:
        sizes = [(640, 480), (2048, 64), (64, 2048), (64, 64)]
        return [PIL.Image.new("RGB", size) for size in sizes]

    def _dim_name(self, name: str, axis: int) -> str:
        return "height" if axis == 2 else "width"


class Sounds(Media):
    def _read(self, file: Path) -> Any:
        return audio.decode(file.read_bytes(), self._processor.sampling_rate)

    def _process(self, item: Any) -> Inputs:
        rate = self._processor.sampling_rate
        return dict(self._processor(item, sampling_rate=rate, return_tensors="pt"))

    def _probes(self) -> list[Any]:
        rate = self._processor.sampling_rate
        return [torch.zeros(round(seconds * rate)).numpy() for seconds in (5, 0.1, 30)]

    def _dim_name(self, name: str, axis: int) -> str:
        return "samples" if name == "input_values" else "frames"
