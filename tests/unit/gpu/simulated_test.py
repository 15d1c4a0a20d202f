"""Runs TVM's CUDA libraries with the C++ runtime. tests/unit/tvm/ops covers the operators."""

import struct
import subprocess
from pathlib import Path

import pytest
import simulation
from scratch_artifacts import run_cases
from scratch_models import with_forward
from scratch_modules import build

from torch_exporter.errors import ExportError

DOUBLING = with_forward("return x * 2")
PTX, MACHINE_CODE = 1, 2


def fat_binary_entries(library):
    """Yields the kind and the architecture of each entry in the library's fat binary."""
    start = library.index(struct.pack("<I", 0xBA55ED50))
    header, size = struct.unpack_from("<6xHQ", library, start)
    place = start + header
    while place < start + header + size:
        kind, own_header, own_size, arch = struct.unpack_from("<H2xIQ12xI", library, place)
        yield kind, arch
        place += own_header + own_size


@pytest.fixture(scope="module")
def decoder_env(tmp_path_factory):
    source = "tests/unit/gpu/decoder_tvm_cuda.debug_files/kernels.cu"
    return simulation.environment(source, tmp_path_factory.mktemp("decoder"))


def test_methods_with_state_give_the_stored_references(tmp_path, decoder_env):
    files = "tests/unit/gpu/decoder_tvm_cuda.manifest.json", "models/decoder.references.safetensors"
    assert not run_cases("tvm_cuda", *files, tmp_path, decoder_env)


def test_two_gpus(decoder_env):
    subprocess.run("tests/unit/gpu/two_gpus", env=decoder_env, check=True)


@pytest.mark.slow
def test_the_softmax_example_at_its_full_size(tmp_path):
    source = "\n" + Path("models/softmax.py").read_text()
    built = build(tmp_path, source, factory="WeightedSum", request={"cuda_archs": [86]})
    assert not simulation.failures(built)


def test_an_earlier_gpu_is_refused_and_a_later_one_is_not(tmp_path):
    later, earlier = (
        build(tmp_path / str(x), DOUBLING, request={"cuda_archs": [x]}) for x in (89, 75)
    )
    assert "architectures (89), but cuda:0 is 86. Build it with 86" in simulation.failures(later)
    assert not simulation.failures(earlier)


def test_by_default_the_library_holds_machine_code_for_each_current_gpu_and_ptx(tmp_path):
    archs = [75, 80, 86, 89, 90, 100, 120]
    built = [build(tmp_path / name, DOUBLING, request={"cuda_archs": []}) for name in "ab"]
    code, again = (each.path.read_bytes() for each in built)
    assert sorted(fat_binary_entries(code)) == [(PTX, 75), *((MACHINE_CODE, x) for x in archs)]
    assert b"__global__" not in code
    assert built[0].manifest.target.cuda_archs == archs and built[0].manifest.target.later_gpus
    assert code == again


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cuda_archs": [85]}, r"`cuda_archs` has \[85\], but CUDA compiles only for \[75, 80"),
        ({"cuda_archs": [86], "options": {"winograd": 4}}, "are for the CPU"),
    ],
)
def test_settings_that_do_not_suit_cuda_are_refused(tmp_path, fields, message):
    with pytest.raises(ExportError, match=message):
        build(tmp_path, DOUBLING, request=fields)
