"""Writes the config and the warm-up data of the Triton models that serve one artifact."""

import argparse
from pathlib import Path

from torch_artifacts.manifest import Manifest
from torch_artifacts.tasks.description import ASSET, Description
from torch_artifacts.triton.interface import Interface
from torch_exporter.capture.files import read_signature
from torch_exporter.commands import _model, add_paths
from torch_exporter.model.eager import Eager
from torch_exporter.packaging.triton import batching, config, examples
from torch_exporter.references.input_generator import InputGenerator


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model.add_model(parser)
    add_paths(parser, signature="from capture", manifest="from link")
    parser.add_argument("--max-sequences", type=int, required=True)
    parser.add_argument("--sequence-timeout", type=int, required=True, help="in seconds")
    for flag in ("--tensors", "--pipeline"):
        parser.add_argument(flag, nargs=2, type=Path, metavar=("CONFIG", "FOLDER"), help="to write")
    parser.add_argument("--description", type=Path, help=f"a huggingface_model's {ASSET}")


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    whole, manifest = read_signature(options.signature), Manifest.read(options.manifest)
    generator, eager = InputGenerator(model, whole), Eager(model, whole)
    try:
        batch, note = batching.largest_batch(manifest.signature, generator, eager), ""
    except batching.NotBatchable as reason:
        batch, note = 0, f"# Dynamic batching is off, since {' '.join(str(reason).split())}.\n"
    limits = config.Limits(batch, options.max_sequences, options.sequence_timeout)
    interface, (path, folder) = Interface(manifest.signature, batch > 0), options.tensors
    _make(folder)
    warmups = examples.for_tensors(folder, manifest.signature, interface, generator, eager)
    fields = config.for_tensors(manifest, interface, limits) | {"model_warmup": warmups}
    path.write_text(note + config.as_text(fields))
    if options.pipeline:
        description = Description.of({ASSET: options.description.read_bytes()})
        path, folder = options.pipeline
        _make(folder)
        fields = config.for_pipeline(manifest, description, limits)
        fields["model_warmup"] = examples.for_pipeline(folder, description)
        path.write_text(config.as_text(fields))


def _make(folder: Path) -> None:
    """Puts a file in it, since Bazel may leave out an empty folder."""
    folder.mkdir(exist_ok=True)
    (folder / ".keep").touch()
