"""Traces a model, and writes its graph, its weights and its signature."""

import argparse
import json
from pathlib import Path

from torch_exporter.capture import source_lines, warmup
from torch_exporter.commands import add_paths
from torch_exporter.commands._model import add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_paths(parser, graph="to write", weights="to write", signature="to write")
    parser.add_argument("--lines", type=Path, help="to write: the source lines, for `explain`")


def warm_up(options: argparse.Namespace) -> None:
    warmup.warm_up()


def run(options: argparse.Namespace) -> None:
    captured, texts = source_lines.capture_with_lines(load_model(options), options.root)
    if options.lines:
        options.lines.write_text(json.dumps(source_lines.by_operator(texts)))
    captured.write(options.graph, options.weights, options.signature)
