"""Joins compiled code and weights into an artifact, and writes its manifest."""

import argparse
from pathlib import Path

from torch_exporter import backends
from torch_exporter.capture.files import Weights
from torch_exporter.commands import add_named_files, add_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", required=True, help="the back end's Python package")
    add_paths(parser, code="from compile", weights="from capture", manifest="to write")
    parser.add_argument("--outputs", type=Path, nargs="+", required=True, help="artifact first")
    add_named_files(parser, "--asset", "a file to copy, named by its path from the manifest")
    add_named_files(parser, "--variant", "from compile, for a further CPU level")
    add_named_files(parser, "--variant-output", "the file for that level's code, if it gets one")


def warm_up(options: argparse.Namespace) -> None:
    backends.warm_up(options.backend, "linking")


def run(options: argparse.Namespace) -> None:
    weights = Weights(options.weights)
    outputs = options.outputs, options.manifest
    files = dict(options.variant_output)
    variants = {cpu: backends.CpuVariant(code, files.get(cpu)) for cpu, code in options.variant}
    backends.link(options.backend, options.code, weights, *outputs, dict(options.asset), variants)
