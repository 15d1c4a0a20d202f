"""Tests the contents of the .pte, and that ExecuTorch's own loader runs it."""

import concurrent.futures
import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
from executorch.runtime import Runtime

import torch_artifacts

SEPARATE = Path("tests/unit/executorch/two_methods_separate.pte")
WEIGHT_BYTES = 4 * 64 * 64


def operators(path):
    return torch_artifacts.load(path).manifest.details["operators"]


def test_stock_loader_gives_the_checkpoints_result():
    weights, x = safetensors.torch.load_file("models/linear.safetensors"), torch.randn(5, 4)
    program = Runtime.get().load_program("models/linear_et.pte")
    (output,) = program.load_method("forward").execute([x])
    torch.testing.assert_close(output, (x @ weights["0.weight"].T + weights["0.bias"]).relu())


def test_stock_loader_threads_state_through_calls():
    program = Runtime.get().load_program("models/small/running_total_et.pte")
    state, totals = program.load_method("initial_state").execute([]), []
    for _ in range(3):
        total, *state = program.load_method("forward").execute([*state, torch.ones(1)])
        totals.append(total.item())
    assert totals == [8, 9, 10]


def test_methods_share_one_copy_of_the_weights():
    assert WEIGHT_BYTES < os.path.getsize("models/small/two_methods_et.pte") < 2 * WEIGHT_BYTES


def test_separate_weights():
    data, x = SEPARATE.with_suffix(".ptd"), torch.randn(2, 64)
    assert SEPARATE.stat().st_size < WEIGHT_BYTES < data.stat().st_size < 2 * WEIGHT_BYTES
    program = Runtime.get().load_program(SEPARATE, data_path=data)
    expected = torch_artifacts.load("models/small/two_methods_et.pte").method("residual")(x)
    assert program.load_method("residual").execute([x])[0].equal(expected)


@pytest.mark.parametrize(
    ("name", "layout"),
    [("upsample", torch.channels_last), ("upsample_to_contiguous", torch.contiguous_format)],
)
def test_layouts(name, layout):
    image = torch.randn(1, 2, 3, 4)
    expected = image.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    for stored in image, image.to(memory_format=torch.channels_last):
        output = torch_artifacts.load(f"models/small/{name}_et.pte")(stored)
        assert output.equal(expected) and output.is_contiguous(memory_format=layout)


def test_manifest_says_what_was_delegated():
    resnet = operators("models/pretrained/resnet18_et.pte")["forward"]
    assert resnet["delegated"]["aten::convolution"] == 21  # One keeps NaN in the max pooling.
    assert "aten::convolution" not in resnet["portable"]
    portable = operators("tests/unit/executorch/decoder_portable.pte")["decode"]
    assert not portable["delegated"] and portable["portable"]["aten::embedding"] == 1


def test_dump_is_readable():
    dump = Path("tests/unit/executorch/two_methods_separate.debug_files/program.txt").read_text()
    assert "residual" in dump and "XnnpackBackend" in dump and "aten.linear" in dump


def test_instances_and_threads():
    total = torch_artifacts.load("models/small/running_total_et.pte", threads=1)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(lambda _: total(torch.ones(1)).item(), range(100)))
    assert sorted(totals) == list(range(8, 108))
    assert total.new_instance()(torch.ones(1)) == 8


def test_any_thread_count_gives_the_same_result():
    path, image = "models/pretrained/resnet18_et.pte", torch.randn(1, 3, 224, 224)
    first, *others = (torch_artifacts.load(path, threads=count) for count in (None, 1, 64))
    for other in others:
        torch.testing.assert_close(other(image), first(image))


def test_cc_runtime_links_neither_libtorch_nor_python():
    env = {"LD_TRACE_LOADED_OBJECTS": "1"}
    listing = subprocess.check_output("runtime/cc/executorch_test_runner", env=env, text=True)
    libraries = [line.split()[0] for line in listing.splitlines()]
    assert "libexecutorch.so" in libraries
    assert not [name for name in libraries if name.startswith(("libtorch", "libc10", "libpython"))]
