"""Runs built libraries, with TVM's own loader and with ours."""

import concurrent.futures
import dataclasses
import itertools
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
from pathlib import Path

import safetensors.torch
import torch
import tvm

import torch_artifacts
from torch_artifacts.manifest import Manifest

RESNET = "models/pretrained/resnet18_tvm.so"


def stock(stem):
    """Returns a function that calls a method as the manifest says, and the weights by name."""
    methods = json.loads(Path(f"{stem}.manifest.json").read_text())["details"]["methods"]
    file = safetensors.torch.load_file(f"{stem}.weights.safetensors")
    tensors = {name: tvm.runtime.from_dlpack(each.clone()) for name, each in file.items()}
    machine = tvm.relax.VirtualMachine(tvm.runtime.load_module(f"{stem}.so"), tvm.cpu())

    def call(method, *arguments):
        weights = [tensors[name] for name in methods[method]["weights"]]
        return machine[methods[method]["function"]](*arguments, *weights)

    return call, tensors


def linked_libraries(path, loader=()):
    env = {"LD_TRACE_LOADED_OBJECTS": "1"}
    listing = subprocess.check_output([*loader, path], env=env, text=True)
    return [line.split()[0] for line in listing.splitlines()]


def test_stock_loader_gives_the_checkpoints_result():
    weights, x = safetensors.torch.load_file("models/linear.safetensors"), torch.randn(5, 4)
    call, _ = stock("models/linear_tvm")
    (output,) = map(torch.from_dlpack, call("forward", tvm.runtime.from_dlpack(x)))
    torch.testing.assert_close(output, (x @ weights["0.weight"].T + weights["0.bias"]).relu())


def test_stock_loader_threads_state_through_calls():
    call, tensors = stock("tests/unit/tvm/counter_tvm")
    state, counts = tensors["state.count"], []
    for _ in range(3):
        count, state = call("forward", state)
        counts.append(count.numpy().item())
    assert counts == [8, 9, 10]


def test_methods_share_one_copy_of_the_weights():
    one_copy = 4 * 64 * 64
    size = os.path.getsize("models/small/two_methods_tvm.weights.safetensors")
    assert one_copy < size < 2 * one_copy


def test_library_needs_only_the_c_library():
    needed = linked_libraries(RESNET, loader=["/lib64/ld-linux-x86-64.so.2"])
    # For a library with no dependency, the loader says "statically linked".
    allowed = ("libc.", "libm.", "libpthread.", "linux", "/", "statically")
    assert not [name for name in needed if not name.startswith(allowed)]


def test_cc_runtime_links_only_tvms_runtime():
    libraries = linked_libraries("runtime/cc/tvm_test_runner")
    ours = [name for name in libraries if any(x in name for x in ("tvm", "torch", "c10", "python"))]
    assert sorted(ours) == ["libtvm_ffi.so", "libtvm_runtime.so"]


def test_committed_logs_are_replayed():
    for path in "models/softmax_tvm.so", "models/pretrained/resnet18_tvm_tuned.so":
        assert torch_artifacts.load(path).manifest.details["schedules"]["tuned"] > 0


def test_any_thread_count_gives_the_same_bits_and_leaves_the_affinity():
    image, cpus = torch.randn(2, 3, 224, 224), os.sched_getaffinity(0)
    first, *others = (torch_artifacts.load(RESNET, threads=count)(image) for count in (None, 1, 64))
    assert all(each.equal(first) for each in others)
    assert os.sched_getaffinity(0) == cpus


def test_calls_from_many_threads():
    module = torch_artifacts.load("models/linear_tvm.so")
    inputs = [torch.randn(size, 4) for size in range(1, 1024, 8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(module, inputs))
    assert all(result.equal(module(x)) for x, result in zip(inputs, results, strict=True))


def test_a_forked_child_can_call_it():
    module, image = torch_artifacts.load(RESNET, threads=2), torch.randn(1, 3, 224, 224)
    expected = module(image).tolist()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: os._exit(module(image).tolist() != expected), daemon=True
    )
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0


def test_reading_state_again_and_again_takes_no_memory():
    peek = torch_artifacts.load("tests/unit/tvm/counter_tvm.so").method("model_peek")

    def resident_after(calls):
        assert all(peek() == 7 for _ in range(calls))
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    # A leak shows in every interval. Linux may fill in huge pages during any one of them.
    sizes = [resident_after(calls) for calls in (1000, 50_000, 50_000, 50_000)]
    assert min(after - before for before, after in itertools.pairwise(sizes)) < 2**21


def test_a_library_that_replaces_another_at_its_path_is_the_one_that_runs(tmp_path):
    results = []
    for stem in "add", "add_to_itself":
        manifest = Manifest.read(Path(f"models/small/{stem}_tvm.manifest.json"))
        names = "model.so", "weights", "model.x86-64-v4.so"
        files = []
        for file, name in zip(manifest.files, names, strict=True):
            shutil.copyfile(f"models/small/{file.name}", tmp_path / name)
            files.append(dataclasses.replace(file, name=name))
        dataclasses.replace(manifest, files=files).write(tmp_path / "model.manifest.json")
        module = torch_artifacts.load(tmp_path / "model.so")
        specs = module.manifest.signature.methods["forward"].inputs
        inputs = [torch.full(spec.shape, number + 1.0) for number, spec in enumerate(specs)]
        results.append((module, module(*inputs).flatten()[0].item()))
    assert [value for _, value in results] == [3, 2]


def test_a_method_that_writes_in_place_leaves_none_of_its_state_for_the_caller_to_store():
    call, tensors = stock("models/decoder_tvm")
    state = [tensors[f"state.{name}"] for name in ("keys", "values", "length")]
    call("decode", *state, tvm.runtime.from_dlpack(torch.tensor(9)))
    keys, _, length = (each.numpy() for each in state)
    assert length == 1 and keys[0].any() and not keys[1:].any()
