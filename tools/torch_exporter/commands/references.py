"""Writes the cases that a model's `.update` target stores in the source tree."""

import argparse

from torch_exporter.commands import _model
from torch_exporter.references import files

add_arguments = _model.add_case_arguments


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    files.reference_cases(model, _model.signatures(options)[0]).write(options.output)
