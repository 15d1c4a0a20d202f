"""Scripts or traces a module that calls artifacts, into one TorchScript file."""

import argparse
import json

from torch_exporter.commands import add_named_files, add_paths
from torch_exporter.commands._model import add_model, load_model
from torch_exporter.packaging.torchscript import building


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_paths(parser, output="to write", manifest="to write", signature="to write")
    parser.add_argument("--mode", choices=["script", "trace"], required=True)
    add_named_files(parser, "--artifact", "its keyword, and its manifest")


def run(options: argparse.Namespace) -> None:
    model = load_model(options)
    manifest = building.build(model, dict(options.artifact), options.mode, options.output)
    manifest.write(options.manifest)
    # The test of the eager model reads the precision from here.
    signature = manifest.signature.to_json() | {"precision": manifest.precision}
    options.signature.write_text(json.dumps(signature))
