"""Writes a reproducible tar."""

import argparse
import json
import os

from torch_exporter.commands import add_paths
from torch_exporter.packaging import bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, contents="JSON: pairs of a path in the tar and a file", output="to write")


def run(options: argparse.Namespace) -> None:
    bundle.write(options.output, dict(json.loads(os.fsdecode(options.contents.read_bytes()))))
