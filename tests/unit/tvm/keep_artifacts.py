"""Keeps the artifacts and cases of the operator tests, for the GPU kit to replay.

Its arguments are the folder to fill, the device, and which tests to take, as for pytest's -k.
$CXX names the compiler.
"""

from torch_exporter import numerics

numerics.pin()

# ruff: noqa: E402 - torch reads those settings on import
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

output, device, selection = Path(sys.argv[1]).absolute(), *sys.argv[2:]
here = Path(__file__).absolute().parent
os.environ["ON_SIMULATED_GPU"] = "1"  # It leaves out the tests that are only for the CPU.

import scratch_modules


def keep(built):
    """Saves the artifact and its cases, in place of running them."""
    test = os.environ["PYTEST_CURRENT_TEST"].partition("::test_")[2].removesuffix(" (call)")
    folder = output / re.sub(r"\W+", "_", test).strip("_")
    folder.mkdir(parents=True)
    for name in ("model.manifest.json", *(each.name for each in built.manifest.files)):
        shutil.copy(built.folder / name, folder)
    built.cases().write(folder / "cases.safetensors")


scratch_modules.CUDA_ARCHS = [] if device == "cuda" else None
scratch_modules.failures = keep
flags = ["-q", "--disable-warnings", "-p", "no:cacheprovider", "--rootdir", str(here)]
sys.exit(pytest.main([*flags, "-k", selection, *map(str, sorted(here.glob("ops/*_test.py")))]))
