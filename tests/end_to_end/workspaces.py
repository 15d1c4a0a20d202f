"""Runs Bazel, and other commands, as a user would outside of this test."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path("MODULE.bazel").resolve().parent


def _users_environment():
    outer = ("LC_ALL", "PYTHON", "RUNFILES", "TEST_")
    return {key: value for key, value in os.environ.items() if not key.startswith(outer)}


def run(*command, cwd=None, succeeds=True, stdin="", **variables):
    """Runs a command, and returns all that it prints."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=_users_environment() | variables,
        input=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if "needs a module registry" in result.stdout:
        pytest.skip(result.stdout.splitlines()[-1])
    assert (result.returncode == 0) == succeeds, result.stdout
    return result.stdout


def copy_of(name, root):
    """Copies one of the workspaces in this folder to `root`, where it still uses this checkout."""
    shutil.copytree(CHECKOUT / "tests/end_to_end" / name, root)
    module = root / "MODULE.bazel"
    module.write_text(module.read_text().replace('"../../..', json.dumps(str(CHECKOUT))[:-1]))
    (root / ".bazelrc").write_text(f"build '--sandbox_add_mount_pair={CHECKOUT}'\n")
    return root


def install_python(version, home):
    """Returns the interpreter of one of the SDK's Pythons, which it first puts in `home`."""
    if not home.exists():
        install = CHECKOUT / "tools/provision.py", "sdk", "python", "unused", home
        run("python3", "-B", *install, "--python", version)
    return home / "bin/python3"


class Workspace:
    def __init__(self, root, output_base):
        self.root = root
        # This server is short-lived, so the JVM's optimizing compiler costs more than it saves.
        jvm = "--host_jvm_args=-XX:TieredStopAtLevel=1"
        self._bazel = CHECKOUT / "tools/bazel", f"--output_base={output_base}", jvm

    def bazel(self, *arguments, succeeds=True, host_compiler=False):
        """Runs Bazel as on a host without a GPU, and returns all that it prints."""
        variables = {} if host_compiler else {"BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN": "1"}
        command = *self._bazel, *arguments
        return run(*command, cwd=self.root, succeeds=succeeds, CUDA_VISIBLE_DEVICES="", **variables)

    def start(self, *arguments):
        command = *self._bazel, *arguments
        env = _users_environment() | {"BAZEL_DO_NOT_DETECT_CPP_TOOLCHAIN": "1"}
        return subprocess.Popen(command, cwd=self.root, env=env)
