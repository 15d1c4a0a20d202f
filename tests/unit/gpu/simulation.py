"""Runs a TVM library for CUDA under the real C++ runtime, on a simulated GPU."""

import os
import re
import subprocess
from pathlib import Path

from scratch_artifacts import compiler

_HERE = Path("tests/unit/gpu").absolute()


def environment(source_file, folder):
    """Compiles CUDA source for the CPU. Returns the environment that makes a program run it."""
    source, kernels = Path(source_file).read_text(), folder / "kernels.so"
    source = source[source.index('extern "C"') :]
    names = dict.fromkeys(re.findall(r"^extern .* (\w+)\(.*\);$", source, flags=re.MULTILINE))
    flags = "-O1 -w -std=c++17 -shared -fPIC -fwrapv -fno-strict-aliasing -U_FORTIFY_SOURCE"
    command = [compiler(), *flags.split(), "-include", _HERE / "simulated_kernels.h", "-o", kernels]
    source += "".join(f"LAUNCHER({name})\n" for name in names)
    subprocess.run([*command, "-xc++", "-"], input=source.encode(), check=True)
    return os.environ | {"LD_PRELOAD": str(_HERE / "libcuda.so.1"), "SIMULATED_KERNELS": kernels}


def failures(built):
    """Returns the failures that cc_artifact_test would report on the simulated GPU."""
    env = environment(built.folder / "debug/kernels.cu", built.folder)
    return built.failures_from_cc("tvm_cuda", env)
