"""A program with a CPU runtime first among its deps, and a GPU runtime after it."""

import ctypes
import re
from pathlib import Path

import torch


def test_it_gets_the_whole_torch_and_no_placeholder():
    assert torch.version.cuda and torch.backends.cudnn.version()
    loaded = [x.split()[-1] for x in Path("/proc/self/maps").read_text().splitlines()]
    assert all("/nvidia/" in path for path in loaded if "/libcu" in path and "libcuda." not in path)
    version = ctypes.c_int()
    assert ctypes.CDLL(None).cudaRuntimeGetVersion(ctypes.byref(version)) == 0
    assert version.value // 1000 == int(torch.version.cuda.partition(".")[0])


def test_the_placeholder_is_given_every_function_of_the_cuda_runtime():
    (library,) = Path(torch.__file__).parents[1].glob("nvidia/*/lib/libcudart.so.*")
    names = {x.decode() for x in re.findall(rb"(?:__)?cuda\w+", library.read_bytes())}
    runtime = ctypes.CDLL(str(library))
    listed = Path("tools/torch_provision/cuda_runtime_functions.txt").read_text().split()
    assert sorted(name for name in names if hasattr(runtime, name)) == listed
