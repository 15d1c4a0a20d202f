"""Writes a C++ header or a Python module whose class has an artifact's methods, typed."""

import argparse

from torch_artifacts.manifest import Manifest
from torch_exporter.commands import add_paths
from torch_exporter.packaging.interfaces import cc_header, py_module


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_paths(parser, manifest="from link", output="to write")
    parser.add_argument("--place", required=True, help="where the class finds the manifest")
    parser.add_argument("--cpp-class", help="the name in C++. Without it, the class is in Python")


def run(options: argparse.Namespace) -> None:
    signature = Manifest.read(options.manifest).signature
    if options.cpp_class:
        text = cc_header.header(signature, options.cpp_class, options.place)
    else:
        text = py_module.module(signature, options.place)
    options.output.write_text(text, encoding="utf-8")
