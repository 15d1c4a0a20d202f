"""Stands in for a transformers model that is called once for each batch."""

from typing import Any

import numpy
import torch
from transformers.utils import ModelOutput

from torch_artifacts.artifact import Artifact
from torch_artifacts.tasks import calls
from torch_artifacts.tasks.description import Description
from torch_artifacts.tasks.pipelines.processors import padding_token


class ForwardModel:
    """Has what a pipeline asks of its model, and fits each batch to the artifact's dims."""

    device, dtype = torch.device("cpu"), torch.float32

    def __init__(self, artifact: Artifact, config: Any, description: Description) -> None:
        self.artifact, self.config, self.input_modalities = artifact, config, description.modality
        self._names = [each.name for each in artifact.method("forward").signature.inputs]
        self.main_input_name = self._names[0]
        self.batch = calls.axis_range(artifact, "forward", 0)
        self._pad_token_id = padding_token(config, description.task, self._names)

    def can_generate(self) -> bool:
        return False

    def forward(self, **given: Any) -> ModelOutput:
        inputs = {x: numpy.asarray(given[x]) for x in self._names if given.get(x) is not None}
        count, length = inputs[self.main_input_name].shape[:2]
        if self.input_modalities == "text":
            inputs = calls.fit_tokens(self.artifact, "forward", inputs, self._pad_token_id)
        parts = []
        for start in range(0, count, self.batch.max):
            rows = numpy.arange(start, min(start + self.batch.max, count))
            # Below the smallest batch, rows are repeated.
            filled = numpy.resize(rows, max(len(rows), self.batch.min))
            outputs = calls.call(self.artifact, "forward", {x: inputs[x][filled] for x in inputs})
            parts.append({name: each[: len(rows)] for name, each in outputs.items()})
        result = {x: torch.from_numpy(numpy.concatenate([y[x] for y in parts])) for x in parts[0]}
        if self.input_modalities == "text":
            for name, tensor in result.items():
                if tensor.dim() == 3 or name in ("start_logits", "end_logits"):
                    result[name] = tensor[:, :length]  # These have an entry for each token.
        return ModelOutput(result)

    __call__ = forward
