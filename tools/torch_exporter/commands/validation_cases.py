"""Writes the few small cases on which the build compares an artifact with eager PyTorch."""

import argparse
import importlib

from torch_exporter.commands import _model
from torch_exporter.validation import cases


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _model.add_case_arguments(parser)
    parser.add_argument("--reduced-precision", help="the artifact's `precision` or `quantize`")


def warm_up(options: argparse.Namespace) -> None:
    importlib.import_module("torch._dynamo")  # A TorchDispatchMode imports it on first use.


def run(options: argparse.Namespace) -> None:
    model = _model.load_model(options)
    cases.make(model, *_model.signatures(options), options.reduced_precision).write(options.output)
