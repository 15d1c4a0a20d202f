"""Tests the errors from loading a GPU artifact on a machine without a GPU."""

import ctypes
import re

import pytest
import torch
from scratch_artifacts import run_cases

import torch_artifacts
from torch_artifacts.backends import tensorrt

ARTIFACTS = {"linear_trt": "tensorrt", "recommender_trt": "tensorrt", "linear_tvm_cuda": "tvm_cuda"}


@pytest.fixture
def cause():
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return r"NVIDIA's driver is missing \(libcuda.so.1"
    return "NVIDIA's driver offers no GPU"


@pytest.mark.parametrize("name", ARTIFACTS)
def test_both_runtimes_name_the_driver(tmp_path, name, cause):
    manifest = f"models/{name}.manifest.json"
    with pytest.raises(torch_artifacts.LoadError, match=cause):
        torch_artifacts.load(manifest)
    assert re.search(cause, run_cases(ARTIFACTS[name], manifest, "", tmp_path))


def test_the_cpu_is_refused():
    with pytest.raises(torch_artifacts.LoadError, match="built for device 'cuda', not 'cpu'"):
        torch_artifacts.load("models/linear_trt.engine", device="cpu")


def test_the_stock_loader_gets_as_far_as_the_engine():
    tensorrt.load_runtime("tensorrt_rtx")
    with pytest.raises(RuntimeError, match=r"(?s)Engine.__new__.*CUDA error"):
        torch.jit.load("models/recommender_trt.pt")
