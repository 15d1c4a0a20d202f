"""The back end under test, as `conformance_suite` describes it in the environment."""

import os
from pathlib import Path

import pytest
from scratch_artifacts import Built

_MODULE, _SUFFIXES = os.environ["BACKEND_MODULE"], os.environ["BACKEND_SUFFIXES"].split()
NAME = _MODULE.rpartition(".")[2]
CC_RUNNER = os.environ.get("BACKEND_CC_RUNNER")


def slow_to_compile(test):
    """Leaves a test of a large graph to `<name>_test_slow`, except for our own TVM kernels."""
    return test if NAME == "tvm" else pytest.mark.slow(test)


def build(folder, source, *, settings=None, **fields):
    request = {"cpu": "x86-64-v3", "compiler": os.environ.get("CXX"), "settings": settings or {}}
    outputs = [f"model{suffix}" for suffix in _SUFFIXES]
    return Built(Path(folder), source, _MODULE, outputs, request=request, seed=0, **fields)
