"""Writes reproducible tars, or a folder."""

import argparse
import json
import os

from torch_exporter.commands import add_named_files, add_paths
from torch_exporter.packaging import bundle


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, contents="JSON: triples of a path in the output, a file and its layer")
    add_named_files(parser, "--output", "a layer or `all`, and the tar or folder to write it to")


def run(options: argparse.Namespace) -> None:
    entries = json.loads(os.fsdecode(options.contents.read_bytes()))
    sources = {path: source for path, source, _ in entries}
    weights = bundle.files_of_artifacts(sources)
    for name, output in options.output:
        chosen = (x for x, _, own in entries if name in ("all", "weights" if x in weights else own))
        write = bundle.write if output.name.endswith((".tar", ".tar.xz")) else bundle.write_folder
        write(output, {path: sources[path] for path in chosen})
