"""The back end under test, as `conformance_suite` describes it in the environment."""

import os
from pathlib import Path

from scratch_artifacts import Built, compiler

NAME = os.environ["BACK_END"]  # Its package in the exporter.
_SUFFIXES = os.environ["SUFFIXES"].split()
CC_RUNNER = os.environ.get("CC_RUNNER")


def build(folder, source, *, settings=None, **fields):
    request = {"cpu": "x86-64-v3", "compiler": compiler(), "settings": settings or {}}
    outputs = [f"model{suffix}" for suffix in _SUFFIXES]
    return Built(Path(folder), source, NAME, outputs, request=request, seed=0, **fields)
