"""Writes the inputs from which quantization takes the ranges of activations."""

import argparse

from torch_exporter.capture.files import read_signature
from torch_exporter.commands import _model
from torch_exporter.references import samples


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model.add_case_arguments(parser, narrowing=False)


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    samples.calibration(model, read_signature(options.signature)).write(options.output)
