"""The main file of every huggingface_model. describe.py gives `make_model` its arguments."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from torch_huggingface import generators, samples, tasks
from torch_huggingface.dims import Dims
from torch_huggingface.repository import Repository, require_weights
from torch_huggingface.single_pass import SinglePass


@torch.no_grad()
def make_model(
    folder: str, task: str, dims: Dims, sample_files: Sequence[str], kv_cache_dtype: str
) -> torch.nn.Module:
    """Returns the model with its weights. Paths start at the root of the runfiles."""
    root = Path(os.environ["RUNFILES_DIR"])
    repository = Repository(root / folder)
    chosen = tasks.choose(repository, task)
    model, missing = repository.load(chosen.auto_class)
    inputs = samples.for_model(repository, chosen, model, [root / each for each in sample_files])
    if not chosen.generates:
        typical = {name: sizes[1] for name, sizes in dims.items()}
        module = SinglePass(model, repository, chosen, inputs, typical).eval()
        if missing:
            require_weights(missing, module(**inputs.batch(typical | {"batch": 1})).values())
        return module
    generator: generators.Generator
    if chosen.name == "text-generation":
        assert isinstance(inputs, samples.Texts)
        kind = generators.BatchedDecoder if "batch" in dims else generators.DecoderOnly
        generator = kind(model, inputs, dims)
    else:
        texts = inputs if isinstance(inputs, samples.Texts) else samples.transcripts(repository)
        generator = generators.EncoderDecoder(model, texts, dims, inputs)
    require_weights(missing, [generator.example_logits])
    generator.store_caches_as(getattr(torch, kv_cache_dtype))
    return generator
