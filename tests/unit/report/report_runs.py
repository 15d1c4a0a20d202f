"""Starts a report target's program as `bazel run` does."""

import json
import os
import subprocess

# Other tests run at the same time, so any noise is accepted.
BRIEFLY = ["--rounds=2", "--seconds=0.01", "--max-noise=1e9"]


def start(target, folder, *arguments):
    env = os.environ | {"BUILD_WORKING_DIRECTORY": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    env["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"  # Jupyter sets this.
    command = [f"tests/unit/report/{target}.sh", *arguments]
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, env=env, text=True, **pipes)


class Run:
    """A finished run, with what it printed and wrote."""

    def __init__(self, target, folder, *arguments, status=0):
        process = start(target, folder, *BRIEFLY, *arguments)
        self.out, self.err = process.communicate()
        assert process.returncode == status, self.err
        self.folder = folder / f"{target}_results"

    def read(self, name="report.json"):
        return json.loads((self.folder / name).read_text())
