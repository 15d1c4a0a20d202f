"""Reads a model's folder with transformers, and says what to do if something is missing."""

import functools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize
from transformers.utils import (
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

from torch_artifacts.tasks.pipelines import processors
from torch_exporter.errors import ExportError, listing, while_doing
from torch_exporter.model import checkpoint_files

HOW_TO_ADD = (
    "Add it to `files`. For a model on the Hub, this prints all that it needs: "
    "bazel run @rules_torch_export//tools/torch_huggingface:pin -- <owner>/<model>"
)
_NEEDS_CODE = (
    "the model needs Python code from its repository, which huggingface_model never runs. Review "
    "that code, and declare the model with torch_model."
)
_PROCESSOR_FILES = {
    "text": "the tokenizer, such as tokenizer.json",
    "image": "preprocessor_config.json",
    "audio": "preprocessor_config.json",
}


class Repository:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        fields = self.read_json("config.json")
        if fields.get("quantization_config"):
            raise ExportError(
                "the checkpoint is quantized already. Use the model's float weights, and set "
                "`quantize` on the artifact."
            )
        if (folder / "adapter_config.json").exists():
            raise ExportError(
                "the model has a PEFT adapter. Save it again after calling merge_and_unload()."
            )
        # Such an embedding model changes a class of transformers, as by attending both ways.
        if "AutoModel" in fields.get("auto_map", ()) and (folder / "modules.json").exists():
            raise ExportError(_NEEDS_CODE)
        try:
            self.config = processors.config(folder)
        except ValueError as error:
            if "auto_map" in fields:
                raise ExportError(_NEEDS_CODE) from None
            raise ExportError(
                f"transformers cannot read config.json, of model type {fields.get('model_type')!r}."
                " Lock a newer transformers with torch_export.sdk, or use torch_model."
            ) from error

    def read_json(self, name: str, default: Any = None) -> Any:
        """Returns a file's content, or `default` if the file is absent and that is not None."""
        if not (self.folder / name).exists():
            if default is None:
                raise ExportError(f"the model lacks {name}. {HOW_TO_ADD}")
            return default
        with while_doing(f"reading {name}"):
            return json.loads((self.folder / name).read_bytes())

    @functools.cache  # noqa: B019 - an action reads one repository
    def processor(self, modality: str) -> Any:
        """Returns the tokenizer, image processor or feature extractor."""
        lacks = f"the model lacks {_PROCESSOR_FILES[modality]}, or it is damaged. {HOW_TO_ADD}"
        try:
            processor = processors.processor(self.folder, modality)
        except (OSError, ValueError, TypeError) as error:
            raise ExportError(lacks) from error
        # Without its files, transformers makes a tokenizer to which every word is unknown.
        names = [*getattr(processor, "vocab_files_names", {}).values()]
        if names and not any((self.folder / x).exists() for x in [*names, "tokenizer.json"]):
            raise ExportError(lacks)
        return processor

    def load(self, auto_class: Any) -> tuple[Any, list[str]]:
        """Returns the model in float32, and the parameters that its checkpoint lacks.

        Those hold NaN, so that `require_weights` can tell whether the task reads them.
        """
        self._require_checkpoint()
        with while_doing("loading the checkpoint"):
            model, report = auto_class.from_pretrained(
                self.folder,
                config=self.config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,  # Its own error would not name the keys.
                output_loading_info=True,
                **processors.LOCAL,
            )
        if misfits := [x[0] for x in report["mismatched_keys"]] + _extra_layers(model, report):
            raise ExportError(listing("config.json does not fit the checkpoint's", misfits))
        tensors = model.state_dict(keep_vars=True)
        missing = [key for key in report["missing_keys"] if tensors[key].is_floating_point()]
        for key in missing:
            tensors[key].detach().fill_(torch.nan)
        # Back ends can pack only a weight that is a constant, and not one under weight_norm.
        for module in list(model.modules()):
            for name in list(getattr(module, "parametrizations", ())):
                parametrize.remove_parametrizations(module, name)
        return model.eval(), missing

    def _require_checkpoint(self) -> None:
        names = {each.name for each in self.folder.iterdir()}
        indexes = [each for each in (SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_INDEX_NAME) if each in names]
        wanted = {SAFE_WEIGHTS_NAME} & names or {WEIGHTS_NAME} & names
        if indexes and SAFE_WEIGHTS_NAME not in names:
            wanted = set(self.read_json(indexes[0])["weight_map"].values())
        for name in sorted(wanted or [SAFE_WEIGHTS_NAME]):
            if name not in names:
                raise ExportError(f"the model lacks {name}. {HOW_TO_ADD}")
            checkpoint_files.reject_lfs_pointer(self.folder / name)


def _extra_layers(model: torch.nn.Module, report: Mapping[str, Any]) -> list[str]:
    """Returns the keys of layers that the model lacks. Other extra keys are for other tasks."""
    lists = [(x, y) for x, y in model.named_modules() if isinstance(y, torch.nn.ModuleList)]
    prefixes = tuple(f"{name}.{len(layers)}." for name, layers in lists)
    return [key for key in report["unexpected_keys"] if key.startswith(prefixes)]


def require_weights(missing: list[str], outputs: Iterable[torch.Tensor]) -> None:
    """Raises ExportError if the outputs depend on parameters that the checkpoint lacks."""
    if missing and any(each.isnan().any() for each in outputs):
        advice = "It was trained for another task. Change `task`, or use a fine-tuned checkpoint."
        raise ExportError(f"{listing('the checkpoint lacks', missing)}\n{advice}")
