"""The torch that CPU targets get, which has placeholders for NVIDIA's libraries."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
import torch


def test_no_cuda_package_is_there_or_loaded():
    names = [each.name for each in importlib.metadata.distributions()]
    assert not [name for name in names if name.startswith(("nvidia", "cuda", "triton"))]
    loaded = [x.split()[-1] for x in Path("/proc/self/maps").read_text().splitlines()]
    of_cuda = {Path(path).parent for path in loaded if "/libcu" in path}
    assert of_cuda == {(Path(torch.__file__).parent / "lib").resolve()}


def test_it_answers_as_a_cpu_build_does():
    assert not torch.cuda.is_available() and torch.cuda.device_count() == 0
    assert torch.version.cuda is None and torch.backends.cudnn.version() is None
    with pytest.raises(RuntimeError, match="No CUDA GPUs"):
        torch.zeros(1).cuda()


def test_importing_the_compilers_prints_nothing():
    command = sys.executable, "-c", "import torch._inductor.compile_fx, torch.utils.flop_counter"
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
