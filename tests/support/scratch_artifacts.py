"""Builds and checks artifacts in the test's own process, which spares each one the imports."""

import functools
import json
import os
import pkgutil
import subprocess
import tempfile
from pathlib import Path

from scratch_models import load

import torch_artifacts
from torch_artifacts.manifest import Manifest
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay
from torch_exporter import backends
from torch_exporter.capture import graph_json
from torch_exporter.capture.capture import capture
from torch_exporter.capture.files import Weights
from torch_exporter.capture.narrowing import narrow
from torch_exporter.references import files, samples
from torch_exporter.validation import cases, checking

# As in a worker, builds share AOTInductor's precompiled headers.
_CACHE = tempfile.TemporaryDirectory(prefix="sdk_cache_")
_OURS = {each.name for each in pkgutil.iter_modules(backends.__path__)}


def compiler():
    """Returns the SDK's g++. The test's target must have `needs_compiler`."""
    return os.environ["CXX"]


class Built:
    """An artifact built from a model's source. `backend` is a module, or the name of our own."""

    def __init__(
        self, folder, source, backend, outputs, *, request=None, narrowed=None, **attributes
    ):
        model = load(folder, source, **attributes)
        self._build(folder, model, capture(model), backend, outputs, request, narrowed)

    @classmethod
    def from_capture(cls, *arguments):
        """Builds a model that is captured already. It takes the arguments of `_build`."""
        built = cls.__new__(cls)
        built._build(*arguments)
        return built

    def _build(
        self, folder, model, captured, backend, outputs, request, narrowed=None, assets=None
    ):
        self.folder, self.path, self.model = folder, folder / outputs[0], model
        captured.write(folder / "graph", folder / "weights", folder / "signature")
        self._signatures = whole, narrower = (
            captured.signature,
            narrow(captured.signature, narrowed or {}, []),
        )
        weights = Weights(folder / "weights")
        module = f"torch_exporter.backends.{backend}" if backend in _OURS else backend
        fields = {
            "weights": weights,
            "examples": samples.examples(self.model, whole, narrower).cases,
            "calibration": samples.calibration(self.model, whole).cases,
            "model": self.model,
            "cache": Path(_CACHE.name),
        }
        folders = folder / "code", folder / "debug", folder
        graph = graph_json.loads((folder / "graph").read_text())
        fields |= request or {}
        self.request = backends.CompileRequest(graph, narrower, whole, *folders, **fields)
        backends.compile(module, self.request)
        paths = [folder / name for name in outputs]
        manifest = self.path.with_suffix(".manifest.json")
        backends.link(module, folder / "code", weights, paths, manifest, assets)
        self.manifest = Manifest.read(manifest)

    @functools.cached_property
    def artifact(self):
        return torch_artifacts.load(self.path)

    def cases(self):
        return files.cases_for_tests(self.model, *self._signatures, None)

    def failures(self):
        """Returns the failures that py_artifact_test would report."""
        manifest, lines = self.artifact.manifest, []
        tolerances = Tolerances(manifest.precision, quantize=manifest.quantize)
        for case in self.cases().cases:
            self.artifact.reset()
            lines += replay(case, manifest.signature, flat_caller(self.artifact), tolerances)
        return lines

    def validation_failures(self):
        """Returns the failures that validation would report."""
        reduced_precision = self.manifest.quantize or self.request.settings.get("precision")
        file = cases.make(self.model, *self._signatures, reduced_precision)
        assert file.cases
        return list(checking.failures(self.artifact, file.cases))

    def failures_from_cc(self, runner, env=None):
        """Returns the failures that cc_artifact_test would report."""
        self.cases().write(self.folder / "cases")
        manifest = self.path.with_suffix(".manifest.json")
        return run_cases(runner, manifest, self.folder / "cases", self.folder, env)


def run_cases(runner, manifest, cases, folder, env=None):
    """Returns what a C++ test runner prints, if it fails. `runner` is a path or a back end."""
    settings = {
        "cases": str(cases),
        "manifest": str(manifest),
        "tolerances": dict.fromkeys(["atol", "min_cosine", "rtol"]),
        "update_command": "",
    }
    (folder / "settings.json").write_text(json.dumps(settings))
    program = runner if "/" in runner else f"runtime/cc/{runner}_test_runner"
    command = [program, folder / "settings.json"]
    result = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True)
    return f"{result.stdout}status {result.returncode}" if result.returncode else ""
