"""Reads a repository's configs, and states what the exporter and the runtime must know of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy

from torch_artifacts.tasks.description import Description
from torch_artifacts.tasks.generation import SETTINGS
from torch_artifacts.tasks.pipelines import processors
from torch_exporter.errors import ExportError, while_doing
from torch_huggingface import dims as model_dims
from torch_huggingface import pooling, samples, tasks
from torch_huggingface.repository import Repository

# These change the tokens, but `generate` lacks them. Each has the value at which it does nothing.
_OTHER_SETTINGS = {
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "stop_strings": None,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}


def describe(
    root: Path,
    folder: str,
    task: str | None,
    dims: Mapping[str, Sequence[int]],
    sample_files: Sequence[str],
    kv_cache_dtype: str,
) -> tuple[dict[str, Any], Description]:
    """Returns the fields of the model's spec that depend on its files, and its description."""
    repository = Repository(root / folder)
    chosen = tasks.choose(repository, task)
    if kv_cache_dtype != "float32" and not chosen.generates:
        raise ExportError(f"a model for {chosen.name} has no KV cache. Leave out `kv_cache_dtype`.")
    with while_doing(f"making a model for {chosen.name}"):
        model = tasks.without_weights(chosen, repository.config)
    inputs = samples.for_model(repository, chosen, model, [root / each for each in sample_files])
    sizes = model_dims.resolve(repository, chosen, model, inputs, dims)
    methods, description = ["forward"], Description(chosen.name, chosen.modality)
    if chosen.modality == "audio":
        repository.processor("text")  # Only the pipeline needs it, but the build should fail.
    if chosen.name == "feature-extraction":
        description = dataclasses.replace(description, embedding=pooling.text_settings(repository))
    if chosen.generates:
        methods = ["encode"] * (chosen.name != "text-generation") + ["prefill", "decode"]
        settings, context = _generation_settings(repository), sizes["context"][-1]
        description = dataclasses.replace(description, context=context, generation=settings)
    arguments = {"folder": folder, "task": chosen.name, "dims": sizes, "sample_files": sample_files}
    arguments["kv_cache_dtype"] = kv_cache_dtype
    spec = {
        "calibration": "calibration" if sample_files else None,
        "cases": "cases" if chosen.generates else None,
        "dims": {name: each for name, each in sizes.items() if name != "context"},
        "factory_args": repr(arguments),
        "inputs": {name: f"{name}_inputs" for name in methods},
        # Eager PyTorch itself misses the default tolerance on many deep, trained models.
        "measures_rounding": True,
        "methods": methods,
    }
    return spec, description


def _generation_settings(repository: Repository) -> dict[str, Any]:
    with while_doing("reading the generation config"):
        config = processors.generation_config(repository.folder).to_dict()
    if config.get("decoder_start_token_id") is None:
        config["decoder_start_token_id"] = config.get("bos_token_id")
    settings = {name: config[name] for name in SETTINGS if config.get(name) is not None}
    for name in settings.keys() & {"eos_token_id", "forced_eos_token_id"}:
        settings[name] = numpy.ravel(settings[name]).tolist()
    others = {x: config[x] for x, y in _OTHER_SETTINGS.items() if config.get(x) not in (None, y)}
    return settings | others
