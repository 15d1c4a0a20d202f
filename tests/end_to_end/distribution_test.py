"""The example service, against each form in which these rules are handed out."""

import contextlib
import hashlib
import os
import platform
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy
import pytest
import torch
import tvm_ffi
from releases import NAME, archive_override, commit_checkout, git_override, write_archive
from workspaces import CHECKOUT, Workspace, run

REQUEST, ANSWER = "1500 40 10  900 70 2\n", "1 0.818\n"
# In a mount namespace: hides each folder before `--`, and runs what comes after.
HIDING = 'while [ "$1" != -- ]; do mount -t tmpfs none "$1"; shift; done; shift; exec env -i "$@"'


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(scope="module")
def repository(scratch):
    return commit_checkout(scratch / "repository")


@pytest.fixture(scope="module")
def archive(scratch, repository):
    with tarfile.open(path := write_archive(repository, scratch)) as opened:
        assert f"{NAME}/tests/unit" not in opened.getnames()
        examples = [each for each in opened if each.name.startswith(f"{NAME}/examples")]
        opened.extractall(scratch, examples, filter="data")
    return path


@contextlib.contextmanager
def service(archive, name, override=None):
    folder = archive.parent / name
    shutil.copytree(archive.parent / NAME / "examples", folder)
    workspace = Workspace(folder / "service", folder / "out")
    if override:
        local = r'local_path_override\(\s+module_name = "rules_torch_export",[^)]*\)'
        edit(workspace.root / "MODULE.bazel", local, override)
    try:
        yield workspace
    finally:
        workspace.bazel("clean", "--expunge")


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count == 1
    path.write_text(text)


@pytest.fixture(scope="module")
def released(archive):
    with service(archive, "from_archive", archive_override(archive)) as workspace:
        workspace.bazel("test", "//:all", "--test_output=errors")
        shutil.copyfile(workspace.root / "bazel-bin/layer.tar", archive.with_name("layer.tar"))
        yield workspace


def serve_alone(workspace, folder):
    """Runs the service from its bundle, with the build out of reach. Returns the tar's size."""
    with tarfile.open(workspace.root / "bazel-bin/layer.tar") as layer:
        layer.extractall(folder, filter="data")
    cache = os.environ.get("TORCH_EXPORT_CACHE") or os.environ.get("XDG_CACHE_HOME")
    hidden = CHECKOUT, workspace.root.parents[1], cache or Path.home() / ".cache"
    alone = "unshare", "--map-root-user", "--mount", "sh", "-ec", HIDING, "sh", *hidden, "--"
    program = folder / "opt/ranker/bin/cc_service"
    for arguments in ([], [folder / "opt/ranker/artifacts"]):
        assert run(*alone, program, *arguments, cwd="/", stdin=REQUEST) == ANSWER
    return (workspace.root / "bazel-bin/layer.tar").stat().st_size


@pytest.mark.parametrize("model", ["ranker_et", "ranker_tvm"])
def test_one_label_changes_the_backend_and_the_bundle_runs_alone(released, tmp_path, model):
    edit(released.root / "BUILD.bazel", r"@ranker//:\w+", f"@ranker//:{model}")
    released.bazel("test", "//:all", "--test_output=errors")
    assert serve_alone(released, tmp_path) < 30e6
    libraries = " ".join(path.name for path in tmp_path.rglob("lib*.so*"))
    assert ("tvm" in libraries, "executorch" in libraries) == ("tvm" in model, "_et" in model)


@pytest.mark.slow
def test_triton_serves_the_model(released):
    released.bazel("test", "//triton:all", "--test_output=errors")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="the host has no compiler")
def test_the_service_builds_with_its_own_compiler(released, tmp_path):
    settings = released.root / ".bazelrc"
    before = settings.read_text()
    try:
        edit(settings, r".*sdk_cc\n", "")
        released.bazel("build", "//:layer", host_compiler=True)
        serve_alone(released, tmp_path)
        assert not list(tmp_path.rglob("libstdc++*"))
    finally:
        settings.write_text(before)


@pytest.mark.slow
def test_git_override_gives_the_same_bundle(released, archive, repository):
    with service(archive, "from_git", git_override(repository)) as workspace:
        workspace.bazel("build", "//:layer")
        layers = workspace.root / "bazel-bin/layer.tar", archive.with_name("layer.tar")
        assert len({hashlib.sha256(each.read_bytes()).digest() for each in layers}) == 1


@pytest.mark.skipif(
    platform.freedesktop_os_release()["ID"] != "debian"
    or not os.environ.get("USE_BAZEL_VERSION", "7").startswith("7"),
    reason="only on Debian, and for Bazel 7, does the launcher supply the other rules",
)
@pytest.mark.parametrize("own_lock", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_workspace_mode(archive, own_lock):
    with service(archive, "without_modules") as workspace:
        root, locks = workspace.root, CHECKOUT / "tools/locks/wheels"
        (root / "MODULE.bazel").unlink()
        (root / "../ranker/WORKSPACE").touch()
        (root / "WORKSPACE").write_text(f"""\
load("@bazel_tools//tools/build_defs/repo:http.bzl", "http_archive")
http_archive(name = "rules_torch_export", urls = ["{archive.as_uri()}"], strip_prefix = "{NAME}")
local_repository(name = "ranker", path = "../ranker")
load("@rules_torch_export//rules:repositories.bzl", "torch_export_repositories")
torch_export_repositories(sdk_lock = {"@//:requirements.lock" if own_lock else None!r})
""")
        if not own_lock:
            workspace.bazel("build", "@ranker//:ranker_tvm")
            return
        # The SDK offers no such package.
        extra = re.search(r"(?m)^mypy-extensions==.*\n( .*\n)*", (locks / "mypy.lock").read_text())
        base = "".join((locks / name).read_text() for name in ("numpy.lock", "torch.lock"))
        (root / "requirements.lock").write_text(base + extra[0])
        edit(root / "../ranker/ranker.py", "import torch\n", "import mypy_extensions, torch\n")
        deps = 'deps = ["@torch_sdk//:mypy_extensions"], factory ='
        edit(root / "../ranker/BUILD.bazel", "factory =", deps)
        workspace.bazel("test", "//...", "--test_output=errors")


@pytest.mark.parametrize("origin", ["file", pytest.param("git", marks=pytest.mark.slow)])
def test_the_wheel_verifies_an_artifact(released, repository, tmp_path, origin):
    run("python3", "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    install = "python3", "-m", "pip", "--python", tmp_path / "venv/bin/python", "install"
    run(*install, "--no-deps", wheel if origin == "file" else f"git+{repository.as_uri()}")
    # In place of gigabytes of downloads.
    (site,) = tmp_path.glob("venv/lib/python*/site-packages")
    folders = {Path(each.__file__).parents[1] for each in (numpy, torch, tvm_ffi)}
    (site / "sdk.pth").write_text("\n".join(map(str, folders)))

    with tarfile.open(released.root.parents[1] / "layer.tar") as layer:
        layer.extractall(tmp_path, filter="data")
    command, artifact = tmp_path / "venv/bin/torch-artifacts", "opt/ranker/artifacts/ranker_tvm.so"
    assert "'features': float32 (flats, 3)" in run(command, "inspect", artifact, cwd=tmp_path)
    assert "is intact, and loads on cpu" in run(command, "verify", artifact, cwd=tmp_path)
    program = f"import torch, torch_artifacts as t; print(t.load('{artifact}')(torch.eye(3)))"
    assert "'best': tensor(1)" in run(command.with_name("python"), "-c", program, cwd=tmp_path)


@pytest.mark.slow
def test_the_tvm_extra_brings_no_torch_and_replays_references(repository, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    run(
        "python3", "-m", "pip", "--python", tmp_path / "bin/python", "install", f"{repository}[tvm]"
    )
    assert not list(tmp_path.glob("lib/python*/site-packages/torch"))
    arguments = "verify", "tvm.so", "--references", "memory.references.safetensors"
    said = run(
        tmp_path / "bin/torch-artifacts", *arguments, cwd=repository / "tests/unit/formats/v1"
    )
    assert "PASSED cases/three" in said
