"""Writes example inputs for each method, at the typical sizes, for compilers that need them."""

import argparse

from torch_exporter.commands import _model
from torch_exporter.references import samples

add_arguments = _model.add_case_arguments


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    samples.examples(model, *_model.signatures(options)).write(options.output)
