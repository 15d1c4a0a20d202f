"""Traces a model, and writes its graph, its weights and its signature."""

import argparse

from torch_exporter.capture import warmup
from torch_exporter.capture.capture import capture
from torch_exporter.commands import add_paths
from torch_exporter.commands._model import add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_paths(parser, graph="to write", weights="to write", signature="to write")


def warm_up(options: argparse.Namespace) -> None:
    warmup.warm_up()


def run(options: argparse.Namespace) -> None:
    capture(load_model(options)).write(options.graph, options.weights, options.signature)
