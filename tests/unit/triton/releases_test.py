"""Ships a repository and a py_binary as folders and layers, and replaces a model's version."""

import concurrent.futures
import filecmp
import os
import shutil
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from http_calls import infer, lookup, post, tensor

from torch_checks import triton_server

HERE = Path("tests/unit/triton").absolute()
LAYERS = ["runtime", "code", "weights"]


def unpack(name, folder):
    for layer in LAYERS:
        with tarfile.open(HERE / f"{name}.{layer}.tar") as archive:
            archive.extractall(folder, filter="data")


def test_retraining_changes_only_the_layer_of_weights():
    pairs = [[HERE / f"layers_{n}.{layer}.tar" for n in (1, 2)] for layer in LAYERS]
    assert [filecmp.cmp(*each, shallow=False) for each in pairs] == [True, True, False]


def test_a_bundled_repository_needs_nothing_of_the_build(tmp_path):
    unpack("layers_1", tmp_path)
    for file in (x for x in tmp_path.rglob("*") if x.suffix in (".json", ".pbtxt", ".pth")):
        assert b"/execroot/" not in file.read_bytes()
    program, env = tmp_path / "opt/models/bin/serve", {"PATH": "/usr/bin:/bin"}
    with triton_server.running(program, env=env, cwd="/") as server:
        assert lookup(server, [[1, 2]])[0] == 200


def test_a_bundled_py_binary_needs_no_python_on_path(tmp_path):
    unpack("service_layers", tmp_path)
    (tmp_path / "readlink").symlink_to(shutil.which("readlink"))
    program = tmp_path / "opt/service_layers/bin/service"
    assert subprocess.check_output([program], env={"PATH": tmp_path}, cwd="/") == b"(2, 6)\n"
    with tarfile.open(HERE / "service_layers.weights.tar") as weights:
        names = {os.path.basename(each.name) for each in weights if not each.isdir()}
    assert names >= {"linear_tvm.manifest.json", "linear_tvm.weights.safetensors"}
    assert all(name.startswith("linear_tvm.") for name in names)


@pytest.mark.parametrize("is_damaged", [False, True], ids=["whole", "damaged"])
def test_a_new_version_drops_no_request_and_a_damaged_one_is_refused(tmp_path, is_damaged):
    models = shutil.copytree(HERE / "release_1", tmp_path / "models")
    flags = f"--model-repository={models}", "--model-control-mode=explicit", "--load-model=lookup"
    with (
        triton_server.running(HERE / "release_1.serve.sh", *flags) as server,
        concurrent.futures.ThreadPoolExecutor(4) as pool,
    ):
        old, is_done = lookup(server, [[1]]), threading.Event()

        def keep_calling():
            return [lookup(server, [[1]]) for _ in iter(is_done.is_set, True)]

        clients = [pool.submit(keep_calling) for _ in range(4)]
        try:
            new = shutil.copytree(HERE / "release_2/lookup/2", models / "lookup/2")
            if is_damaged:
                weights = new / "artifact/lookup.weights.safetensors"
                weights.write_bytes(weights.read_bytes()[:-1] + b"?")
            loaded = post(server, "repository/models/lookup/load")
            now = lookup(server, [[1]])
        finally:
            is_done.set()
        answers = [each for client in clients for each in client.result()]
    assert now[0] == 200 and (now == old) == is_damaged
    assert (loaded.status, b"SHA-256" in loaded.data) == (
        (400, True) if is_damaged else (200, False)
    )
    assert answers and all(each in (old, now) for each in answers)


def test_an_open_sequence_goes_on_in_its_own_version(tmp_path):
    source = Path("../_triton/tests/unit/triton/models.models/models/decoder_et").absolute()
    (model := tmp_path / "decoder").mkdir()
    for name in "1", "warmup":
        shutil.copytree(source / name, model / name)
    (model / "runtime").symlink_to(source / "runtime")
    # Loading must not take longer than the sequence may be idle.
    config = (source / "config.pbtxt").read_text()
    (model / "config.pbtxt").write_text(config.replace("microseconds: 4", "microseconds: 400"))
    flags = f"--model-repository={tmp_path}", "--model-control-mode=explicit", "--load-model=*"
    with triton_server.running(HERE / "models.serve.sh", *flags) as server:
        token, old = tensor("token", "INT64", [7]), "decoder/versions/1"
        infer(server, old, token, sequence_id=1, sequence_start=True)
        want = infer(server, old, token, sequence_id=1, sequence_end=True)
        infer(server, old, token, sequence_id=2, sequence_start=True)
        shutil.copytree(model / "1", model / "2")
        assert post(server, "repository/models/decoder/load").status == 200
        assert infer(server, old, token, sequence_id=2, sequence_end=True) == want
        assert want[0] == 200
