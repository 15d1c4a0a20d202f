"""Writes the inputs from which quantization takes the ranges of activations."""

import argparse

from torch_exporter.commands import _model
from torch_exporter.references import samples

add_arguments = _model.add_case_arguments


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    samples.calibration(model, _model.signatures(options)[0]).write(options.output)
