"""Writes the cases that tests replay: the stored ones, and more that are computed now."""

import argparse
from pathlib import Path

from torch_exporter.commands import _model
from torch_exporter.references import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model.add_case_arguments(parser)
    parser.add_argument("--references", type=Path, help="the committed cases; need not exist")


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    cases = files.cases_for_tests(model, *_model.signatures(options), options.references)
    cases.write(options.output)
