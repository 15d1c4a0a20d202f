"""One module for each command, with `add_arguments(parser)` and `run(options)`.

A module may also have `warm_up(options)`, for work that is the same for every model. Each has its
own Bazel target, so that editing one reruns only the actions that depend on it.
"""

import argparse
import json
from pathlib import Path
from typing import Any


def add_paths(parser: argparse.ArgumentParser, **helps: str) -> None:
    """Adds a required path for each keyword."""
    for name, text in helps.items():
        parser.add_argument(f"--{name}", type=Path, required=True, help=text)


def add_named_files(parser: argparse.ArgumentParser, flag: str, text: str) -> None:
    """Adds a flag that takes a name and a file, and may be repeated."""
    metavar = ("NAME", "FILE")
    parser.add_argument(flag, nargs=2, action=_NamedFile, default=[], metavar=metavar, help=text)


def add_narrowing(parser: argparse.ArgumentParser) -> None:
    """Adds an artifact rule's `dims` and `methods`."""
    parser.add_argument("--dims", type=json.loads, default={}, help="JSON: narrower ranges")
    parser.add_argument("--methods", type=json.loads, default=[], help="JSON: fewer methods")


class _NamedFile(argparse.Action):
    def __call__(self, parser: Any, options: Any, values: Any, option_string: Any = None) -> None:
        name, path = values
        setattr(options, self.dest, [*getattr(options, self.dest), [name, Path(path)]])
