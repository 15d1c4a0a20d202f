"""Tests that an artifact's file, and then its process, hold one copy of the weights."""

import multiprocessing
import re
from pathlib import Path

import numpy
import pytest
from process_memory import peak_growth, status

import torch_artifacts

WEIGHT_BYTES = 2**25
TOKENS = numpy.array([1, 2])


def load(name, **options):
    return torch_artifacts.load(f"tests/unit/services/{name}.manifest.json", **options)


@pytest.fixture(scope="module", autouse=True)
def with_libraries_loaded():
    for name in "tied_tvm", "tied_et", "tied_aoti":
        load(name)(TOKENS)


@pytest.mark.parametrize("name", ["tied_tvm", "tied_et", "tied_et_separate"])
def test_tied_weights_are_stored_once(name):
    assert sum(file.size for file in load(name).manifest.files) < 1.02 * WEIGHT_BYTES


def test_tvm_loads_one_copy():
    with peak_growth() as growth:
        load("tied_tvm")(TOKENS)
    assert growth.bytes < 1.1 * WEIGHT_BYTES


@pytest.mark.parametrize("name", ["tied_tvm", "tied_aoti"])
def test_mapped_weights_are_the_files_own_pages(name):
    before, artifact = status("RssAnon"), load(name, mmap=True)
    result = artifact(TOKENS)
    assert status("RssAnon") - before < 0.1 * WEIGHT_BYTES
    numpy.testing.assert_equal(result, load(name)(TOKENS))


@pytest.mark.parametrize("name", ["tied_tvm", "tied_et"])
def test_a_forked_worker_shares_the_weights(name):
    def private_bytes():
        rollup = Path("/proc/self/smaps_rollup").read_text()
        return int(re.search(r"Private_Dirty:\s+(\d+)", rollup)[1]) * 1024

    def work():
        before = private_bytes()
        artifact(TOKENS)
        assert private_bytes() - before < 0.5 * WEIGHT_BYTES

    artifact = load(name)
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    assert child.exitcode == 0


def test_memory_follows_the_sizes_in_use_and_not_the_largest():
    with peak_growth() as growth:
        result = load("wide_et")(numpy.ones((3, 4), numpy.float32))
    assert growth.bytes < 2**24 and result.shape == (3, 6)
