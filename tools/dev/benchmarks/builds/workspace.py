"""A workspace that declares each artifact twice: with our rules, and as a plain genrule."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

CHECKOUT = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"])
MODELS = "linear normalized classifier pooled depthwise Attention Gated Residual".split()  # noqa: SIM905
BACKENDS = ["aoti", "et", "tvm"]
_MODULE = """\
bazel_dep(name = "rules_torch_export")
local_path_override(module_name = "rules_torch_export", path = {checkout})
use_repo(use_extension("@rules_torch_export//rules:extensions.bzl", "torch_export"), "torch_sdk")
"""
_LOAD = """\
load("@rules_torch_export//rules:defs.bzl", "executorch_program", "py_artifact_test",
     "torch_aot_library", "torch_model", "torch_package", "tvm_module")
"""
_MODEL = """\
torch_model(name = "{name}", srcs = ["{source}"], factory = "{factory}", {more})
torch_aot_library(name = "{name}_aoti", model = "{name}")
executorch_program(name = "{name}_et", model = "{name}")
tvm_module(name = "{name}_tvm", model = "{name}")
py_artifact_test(name = "{name}_test", artifact = "{name}_aoti")
[genrule(
    name = "plain_{name}_" + kind,
    srcs = ["{source}"] + {checkpoint},
    outs = ["plain_{name}." + suffix],
    tools = [tool],
    cmd = "$(execpath %s) %s $@ $(execpath {source}) {factory} %s >/dev/null 2>&1" % (
        tool, kind, " ".join({checkpoint})),
) for kind, suffix in [("aoti", "pt2"), ("et", "pte"), ("tvm", "so")]
  for tool in ["@rules_torch_export//tools/dev/benchmarks/builds:plain_export"]]
"""
_MANY = """\
torch_model(name = "model", srcs = ["//:zoo.py"], factory = "linear", seed = 0)
[torch_package(name = "artifact%d" % number, model = "model") for number in range(25)]
"""


class Workspace:
    def __init__(self, folder: Path, checkpoint: Path, jobs: int) -> None:
        self.root, self._folder, self._jobs = folder / "workspace", folder, jobs
        self.root.mkdir()
        (self.root / "MODULE.bazel").write_text(_MODULE.format(checkout=json.dumps(str(CHECKOUT))))
        shutil.copyfile(CHECKOUT / "tools/dev/benchmarks/builds/zoo.py", self.root / "zoo.py")
        shutil.copyfile(checkpoint, self.root / "resnet.safetensors")
        source = (CHECKOUT / "models/pretrained/resnet18.py").read_text()
        (self.root / "resnet.py").write_text(source.replace("batch: int", "batch: int = 1"))
        small = {"source": "zoo.py", "more": "seed = 0", "checkpoint": []}
        models = [_MODEL.format(name=name, factory=name, **small) for name in MODELS]
        resnet = _MODEL.format(
            name="resnet",
            source="resnet.py",
            factory="make_model",
            more='weights = ["resnet.safetensors"], deps = ["@torch_sdk//:timm"]',
            checkpoint=["resnet.safetensors"],
        )
        declarations = [_LOAD, 'exports_files(["zoo.py"])\n', *models, resnet]
        (self.root / "BUILD").write_text("".join(declarations))

    def declare_many(self, count: int) -> str:
        """Declares `count` artifacts, and returns the target pattern that matches them."""
        for number in range(count // 25):
            (package := self.root / f"many{count}/{number}").mkdir(parents=True)
            (package / "BUILD").write_text(_LOAD + _MANY)
        return f"//many{count}/..."

    def cold_seconds(self, targets: Sequence[str]) -> float:
        """Times a build with no outputs and no workers. Fetching and analysis are not timed."""
        self.bazel("clean")
        self.bazel("build", "--nobuild", *targets)
        return self.seconds(*targets)

    def seconds(self, *arguments: str) -> float:
        os.sync()
        start = time.perf_counter()
        self.bazel("build", *arguments)
        return time.perf_counter() - start

    def mnemonics(self, *arguments: str) -> list[str]:
        """Runs a Bazel command, and returns the mnemonics of the actions that it executed."""
        log = self._folder / "actions.json"
        self.bazel(*arguments, f"--execution_log_json_file={log}")
        return sorted(set(re.findall(r'"mnemonic": "(\w+)"', log.read_text())))

    def bazel(self, command: str, *arguments: str) -> None:
        start = [str(CHECKOUT / "tools/bazel"), f"--output_base={self._folder / 'out'}", command]
        flags = [f"--jobs={self._jobs}", f"--sandbox_add_mount_pair={CHECKOUT}"]
        env = {k: x for k, x in os.environ.items() if not k.startswith(("PYTHON", "RUNFILES"))}
        result = subprocess.run(
            [*start, *flags, *arguments], cwd=self.root, env=env, capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(result.stderr)
