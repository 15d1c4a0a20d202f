"""The arguments and the set-up of the commands that run the user's code."""

import argparse
import os
from pathlib import Path
from typing import Any

from torch_artifacts.signature import Signature
from torch_exporter.capture.files import read_signature
from torch_exporter.capture.narrowing import narrow
from torch_exporter.commands import add_narrowing, add_paths
from torch_exporter.model import sources
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel


def add_model(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    parser.add_argument("--model", type=Path, required=required, help="JSON: rule attributes")
    parser.add_argument("--root", type=Path, default=Path(), help="where its paths start")
    parser.add_argument("--files", type=Path, help="lines of 'path under a new root<TAB>file'")


def add_case_arguments(parser: argparse.ArgumentParser, *, narrowing: bool = True) -> None:
    """Adds the arguments of a command that writes a file of cases."""
    add_model(parser)
    if narrowing:
        add_narrowing(parser)
    add_paths(parser, signature="from capture", output="to write")


def signatures(options: argparse.Namespace) -> tuple[Signature, Signature]:
    """Returns the model's signature, and what is left of it after --dims and --methods."""
    signature = read_signature(options.signature)
    return signature, narrow(signature, options.dims, options.methods)


def load_model(options: argparse.Namespace) -> UserModel:
    """Loads the model. It makes the paths in `options` absolute, so read those after calling it."""
    spec = stage(options)
    return UserModel(spec, options.root)


def stage(options: argparse.Namespace) -> ModelSpec:
    """Lays the model's files out under `options.root`, and returns its spec."""
    spec = ModelSpec.read(options.model)
    if options.files:
        options.root = sources.stage(options.files, options.scratch / "sources")
        vars(options).update({name: _absolute(value) for name, value in vars(options).items()})
        # A worker starts among all of the workspace's files. The model must see only its own.
        os.chdir(options.root / spec.main.partition("/")[0])
    options.root = Path(os.path.abspath(options.root))
    return spec


def _absolute(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_absolute, value))
    return value.absolute() if isinstance(value, Path) else value
