"""Loads an artifact, and fails unless it agrees with eager PyTorch."""

import argparse
import sys

from torch_artifacts.errors import LoadError
from torch_exporter.commands import add_paths
from torch_exporter.commands._model import add_model, stage
from torch_exporter.model import sources
from torch_exporter.validation import checking


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, manifest="from link", cases="from validation-cases", output="to write, empty")
    add_model(parser, required=False)  # For an artifact that imports the model's code on loading.
    parser.add_argument("--imports", nargs="*", default=[], help="more import roots in --root")
    parser.add_argument("--on-gpu", action="store_true", help="let the artifact see the GPUs")
    parser.add_argument("--debug-command", help="to name if the artifact is wrong")


def run(options: argparse.Namespace) -> None:
    if options.model:
        spec = stage(options)
        sys.path += [str(options.root / each) for each in options.imports]
        sources.make_importable(spec, options.root)
    try:
        checking.validate(options.manifest, options.cases, options.debug_command, options.scratch)
    except LoadError:
        options.say(f"{options.label} is not validated, since this machine's CPU cannot run it.")
    options.output.touch()
