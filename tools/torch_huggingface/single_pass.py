"""The model of every task that takes one call: embeddings, classification, spans and boxes."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torch_exporter.errors import ExportError
from torch_huggingface.pooling import Pooling
from torch_huggingface.repository import Repository
from torch_huggingface.samples import Inputs, Media, Texts
from torch_huggingface.tasks import Task


class SinglePass(torch.nn.Module):
    """`forward` takes what the processor returns, and gives the task's outputs by name."""

    def __init__(
        self,
        model: Any,
        repository: Repository,
        task: Task,
        samples: Texts | Media,
        typical: Mapping[str, int],
    ) -> None:
        super().__init__()
        self.model, self._task, self._samples, self._typical = model, task, samples, typical
        if task.name == "feature-extraction":
            self.pooling = Pooling(repository)
        if "use_cache" in inspect.signature(model.forward).parameters:
            model.config.use_cache = False
        # The signature lets callers pass the inputs by position, and gives them their names.
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(name, kind) for name in samples.names])

        def forward(*args: torch.Tensor, **kwargs: torch.Tensor) -> Inputs:
            return self._run(signature.bind(*args, **kwargs).arguments)

        vars(forward)["__signature__"] = signature
        vars(self)["forward"] = forward

    def _run(self, inputs: Inputs) -> Inputs:
        outputs = self.model(**inputs, return_dict=True)
        if not self._task.embeds:
            return {name: outputs[name] for name in self._task.outputs}
        name = "last_hidden_state" if self._task.modality == "text" else "pooler_output"
        if name not in outputs:
            raise ExportError(
                f"{type(self.model).__name__} returns no {name} to make embeddings from. Declare "
                "the model with torch_model."
            )
        if self._task.modality == "text":
            return {"embeddings": self.pooling(outputs[name], inputs.get("attention_mask"))}
        return {"embeddings": outputs[name].flatten(1)}

    def forward_inputs(self, **sizes: int) -> Inputs:
        return self._samples.batch(sizes)

    def calibration(self) -> Iterator[Inputs]:
        for _ in range(draws(self._samples)):
            yield self._samples.batch(self._typical)


def draws(samples: Texts | Media) -> int:
    """Returns how many random batches calibration takes from the samples."""
    return min(max(samples.count, 16), 128)
