"""Completes the spec of a huggingface_model from its configs, and says what its task is."""

import argparse
import importlib.util
import json

from torch_exporter.commands import add_paths
from torch_exporter.commands._model import add_model, stage
from torch_exporter.errors import ExportError
from torch_exporter.model import sources


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_paths(parser, spec="to write: the whole spec", description="to write: the task's asset")


def run(options: argparse.Namespace) -> None:
    partial = stage(options)
    sources.make_importable(partial, options.root)
    if not importlib.util.find_spec("transformers"):
        raise ExportError("huggingface_model needs transformers in the lock of `torch_export.sdk`.")
    from torch_huggingface.describe import describe

    fields, description = describe(options.root, **partial.factory_args)
    options.spec.write_text(json.dumps(json.loads(options.model.read_bytes()) | fields))
    description.write(options.description)
