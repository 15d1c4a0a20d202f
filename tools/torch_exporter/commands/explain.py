"""Fails with the model's source lines if `compile --record-blockers` found any blocker."""

import argparse
import json

from torch_exporter import blockers
from torch_exporter.commands import add_paths
from torch_exporter.errors import ExportError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, code="from compile", lines="from capture", output="to write: unused inputs")


def run(options: argparse.Namespace) -> None:
    if (record := options.code / blockers.RECORD).exists():
        lines = json.loads(options.lines.read_bytes())
        raise ExportError(blockers.Blocked.read(record).message(lines))
    options.output.write_text(f"{options.lines}\n")  # Bazel then ignores changes to that file.
