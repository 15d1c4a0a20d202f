"""Follows docs/tutorial.md with each form of a release, and then calls its model without Bazel."""

import re
import shutil
import tempfile
from pathlib import Path

import pytest
from releases import archive_override, commit_checkout, git_override, write_archive
from workspaces import CHECKOUT, Workspace, install_python, run

# For each of the wheel's extras for a CPU, the main file of an artifact that needs it.
ARTIFACTS = {
    "aoti": "aoti.pt2",
    "executorch": "executorch.pte",
    "torch-package": "package.pt",
    "torchscript": "torchscript.pt",
    "tvm": "artifact.so",
}
MORE_BACKENDS = """
load("@rules_torch_export//rules:defs.bzl",
     "executorch_program", "torch_aot_library", "torch_package", "torchscript_module")

torch_aot_library(name = "aoti", model = ":classifier")
executorch_program(name = "executorch", model = ":classifier")
torch_package(name = "package", model = ":classifier")
torchscript_module(name = "torchscript", srcs = ["wrapper.py"], factory = "Wrapper",
                   artifacts = {"inner": ":aoti"}, dims = {"batch": (1, 256)})
"""
WRAPPER = """
import torch

class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input):
        return self.inner(input)

def get_inputs(batch):
    return torch.randn(batch, 64)
"""


def follow(workspace, override):
    """Yields all that each command prints."""
    page = (CHECKOUT / "docs/tutorial.md").read_text()
    for language, text in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        named = re.match(r"(?:#|//) ([\w.]+)\n", text)
        if named or language == "starlark":
            with (workspace.root / (named[1] if named else "BUILD.bazel")).open("a") as file:
                file.write(re.sub("local_path_override.*", override, text))
        else:
            for command in re.findall(r"(?m)^bazel ([^#\n]*)", text):
                yield workspace.bazel(*command.split())


@pytest.fixture(scope="module")
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        commit_checkout(Path(folder, "repository"))
        yield Path(folder)


def run_tutorial(scratch, name, override):
    """Returns the class that it predicts, and leaves its artifacts in `<name>_built`."""
    workspace = Workspace(scratch / name, scratch / f"{name}_out")
    workspace.root.mkdir()
    try:
        *_, tests, from_python, from_cc = follow(workspace, override)
        (workspace.root / "wrapper.py").write_text(WRAPPER)
        with (workspace.root / "BUILD.bazel").open("a") as file:
            file.write(MORE_BACKENDS)
        workspace.bazel("build", *(Path(each).stem for each in ARTIFACTS.values()))
        skipped = shutil.ignore_patterns("*.runfiles", "external", "_*")
        shutil.copytree(workspace.root / "bazel-bin", scratch / f"{name}_built", ignore=skipped)
    finally:
        workspace.bazel("clean", "--expunge")
    assert "3 tests pass" in tests
    assert from_python.split()[-1] == from_cc.split()[-1]
    return int(from_cc.split()[-1])


@pytest.fixture(scope="module")
def predicted(scratch):
    archive = write_archive(scratch / "repository", scratch)
    return run_tutorial(scratch, "archive", archive_override(archive))


def test_a_git_url_predicts_what_the_archive_does(scratch, predicted):
    assert run_tutorial(scratch, "git", git_override(scratch / "repository")) == predicted


@pytest.mark.parametrize(
    ("extra", "version"),
    [
        ("aoti", "3.13"),
        ("executorch", "3.12"),
        ("torch-package", "3.12"),
        ("torchscript", "3.11"),
        *(("tvm", version) for version in ("3.11", "3.12", "3.13")),
    ],
)
def test_the_wheel_predicts_it_in_a_fresh_environment(scratch, predicted, extra, version):
    with tempfile.TemporaryDirectory() as venv:
        run(install_python(version, scratch / version / "root"), "-m", "venv", venv)
        python = Path(venv, "bin/python")
        run(python, "-m", "pip", "install", "--no-compile", f"{scratch / 'repository'}[{extra}]")
        program = (scratch / "archive/predict.py").read_text()
        program = program.replace("classifier_py.load()", f"load({ARTIFACTS[extra]!r})")
        program = program.replace("import classifier_py", "from torch_artifacts import load")
        assert (
            int(run(python, "-c", program, cwd=scratch / "archive_built").split()[-1]) == predicted
        )
