"""Tests the contents of the .pt2, and that PyTorch's own loader runs it."""

import os
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch._inductor.package

import torch_artifacts
from torch_exporter.backends.aoti import linking

TOOLS = Path(os.environ["CXX"]).parent
LINEAR = "models/linear_aoti.pt2"
DECODER = "models/decoder_aoti.pt2"


def run_on_library(tool, options, package, folder, place="aotinductor"):
    with zipfile.ZipFile(package) as archive:
        library = archive.extract(f"model/data/{place}/model/model.wrapper.so", folder)
    command = [TOOLS / f"x86_64-conda-linux-gnu-{tool}", *options, library]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture
def stock_load():
    with torch._inductor.config.patch({"cpp.cxx": (str(TOOLS / "x86_64-conda-linux-gnu-g++"),)}):
        yield torch._inductor.package.load_package


def test_stock_loader_gives_the_checkpoints_result(stock_load):
    weights, x = safetensors.torch.load_file("models/linear.safetensors"), torch.randn(5, 4)
    expected = (x @ weights["0.weight"].T + weights["0.bias"]).relu()
    torch.testing.assert_close(torch._inductor.aoti_load_package(LINEAR)(x), expected)


def test_stock_loader_shares_state_between_methods(stock_load):
    ours = torch_artifacts.load(DECODER)
    with zipfile.ZipFile(DECODER) as archive:
        state = safetensors.torch.load(archive.read("model/data/state.safetensors"))
    for name, tokens in ("prefill", torch.tensor([3, 1, 4])), ("decode", torch.tensor(9)):
        tensors = [state[each] for each in ours.method(name).signature.state]
        assert stock_load(DECODER, name)(*tensors, tokens).equal(ours.method(name)(tokens))


def test_stock_loader_tells_methods_with_one_prefix_apart(stock_load):
    count = torch.tensor(7)
    assert stock_load("tests/unit/aoti/counter_aoti.pt2")(count) == 8
    assert stock_load("tests/unit/aoti/counter_aoti.pt2", "model_peek")(count) == 8


@pytest.mark.parametrize(("name", "batch"), [("convolutions_aoti", 1), ("convolutions_frozen", 2)])
def test_stock_loader_runs_packed_layers(stock_load, name, batch):
    path, image = f"tests/unit/aoti/{name}.pt2", torch.randn(batch, 1, 12, 16)
    ours = torch_artifacts.load(path)
    torch.testing.assert_close(ours(image), tuple(stock_load(path)(image)))


def test_methods_share_one_copy_of_the_weights():
    embedding, projection, bias = 50 * 16, 16 * 48, 48
    size = torch_artifacts.load(DECODER).manifest.details["weights"]["size"]
    assert size == 4 * (embedding + projection + bias) + linking.BLOB_PADDING


@pytest.mark.parametrize("package", [LINEAR, "tests/unit/aoti/convolutions_aoti.pt2"])
def test_v3_has_avx2_and_no_avx512(package, tmp_path):
    listing = run_on_library("objdump", ["-d"], package, tmp_path)
    assert "%ymm" in listing
    # Every AVX-512 instruction has the EVEX prefix, or uses a mask register.
    assert not re.findall(r":\t62 [^\t\n]*\t\w.*|%zmm|%k[0-7]", listing)


def test_v4_has_avx512_whatever_built_it(tmp_path):
    assert re.search(
        r"vmaxps.*%zmm",
        run_on_library("objdump", ["-d"], "tests/unit/aoti/linear_v4.pt2", tmp_path),
    )


def test_the_default_also_has_avx512_over_the_same_weights(tmp_path):
    package = "tests/unit/aoti/convolutions_aoti.pt2"
    listing = run_on_library("objdump", ["-d"], package, tmp_path, "cpu_levels/x86-64-v4")
    assert re.search(r"vfmadd.*%zmm", listing)
    assert list(torch_artifacts.load(package).manifest.target.variants) == ["x86-64-v4"]
    with zipfile.ZipFile(package) as archive:
        assert sum(name.endswith(".blob") for name in archive.namelist()) == 1


def test_baseline_has_no_avx(tmp_path):
    listing = run_on_library("objdump", ["-d"], "tests/unit/aoti/counter_aoti.pt2", tmp_path)
    assert not re.findall(r"\tv[a-z]+ .*%[xyz]mm.*", listing)


def test_library_has_threads_and_needs_little(tmp_path):
    listing = run_on_library(
        "readelf", ["-Wdls"], "tests/unit/aoti/convolutions_aoti.pt2", tmp_path
    )
    assert "GOMP_parallel" in listing
    assert not re.findall(r"RPATH|RUNPATH|libtorch\.so|GNU_STACK.*RWE", listing)


@pytest.mark.parametrize("package", [LINEAR, "tests/unit/aoti/awkward_aoti.pt2"])
def test_no_path_of_the_build_machine(package):
    assert not re.findall(rb"execroot|sandbox/|/tmp/|torch_exporter_", Path(package).read_bytes())
