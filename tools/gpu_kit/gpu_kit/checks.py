"""The kit's checks. TVM's artifacts come prebuilt, and the other back ends compile on the host."""

import functools
import importlib.metadata
import importlib.util
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from gpu_kit.running import SKIPPED, Command, Row, Runner

_Job = Callable[[], None]
_PYTHON = (sys.executable, "-P", "-m")
_WRAPPED = "transformer"  # The model that the TorchScript wrapper holds.
_TORCH_TENSORRT = "2.14"  # The exporter uses its private API.
_MANIFEST = "model.manifest.json"
_CASES = "cases.safetensors"
# For each back end that compiles on this host: its artifact's suffix and extra compile arguments.
_COMPILERS = {"aoti_cuda": (".pt2", ["--cpu", "x86-64"]), "tensorrt": (".pt", [])}


class Checks:
    def __init__(self, kit: Path, scratch: Path, runner: Runner) -> None:
        self._kit, self._scratch, self._runner = kit, scratch, runner
        self._index = json.loads((kit / "index.json").read_bytes())
        self._sources, self._device = kit / "sources", self._index["device"]
        self._manifests: dict[str, dict[str, Path]] = {name: {} for name in self._index["models"]}
        # Inductor and Triton use the host's CUDA toolkit.
        if nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
            os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))

    def correctness_jobs(self) -> Iterator[_Job]:
        """Yields independent jobs, the longest first."""
        for backend in _COMPILERS:
            if reason := self._skip_reason(backend):
                self._runner.add(Row(backend, SKIPPED, reason))
                continue
            for name in self._index["models"]:
                yield functools.partial(self._compile_and_check, backend, name)
            yield functools.partial(self._compile_and_check, backend, _WRAPPED, tf32=True)
        yield functools.partial(self._runner.run, "host", _probe("host"), shows_output=True)
        for name in self._index["models"]:
            yield functools.partial(self._check_tvm_model, name)
        for folder in sorted(self._kit.glob("operators/*")):
            check = f"tvm: operators {folder.name}"
            yield functools.partial(self._replay_tvm, check, folder / _MANIFEST, folder / _CASES)

    def speed_jobs(self) -> Iterator[_Job]:
        """Yields a job for each model, which times the artifacts that passed their checks."""
        for name, manifests in self._manifests.items():
            passed = [
                f"{backend}={path}"
                for backend, path in manifests.items()
                if self._runner.has_passed(f"{backend}: {name} from Python")
            ]
            spec, lock = self._sources / self._index["specs"][name], self._scratch / "timing.lock"
            command = _probe("time_model", self._sources, spec, lock, self._device, *passed)
            yield functools.partial(self._runner.run, f"speed: {name}", command, shows_output=True)

    def _skip_reason(self, backend: str) -> str | None:
        if backend != "tensorrt":
            return None
        if self._device != "cuda":
            return "this kit is for the CPU"
        if not importlib.util.find_spec("torch_tensorrt"):
            return "torch_tensorrt is not installed"
        (name, *_) = importlib.metadata.packages_distributions()["torch_tensorrt"]
        if not importlib.metadata.version(name).startswith(f"{_TORCH_TENSORRT}."):
            return f"it needs torch_tensorrt {_TORCH_TENSORRT}"
        return None

    def _model(self, name: str) -> Command:
        return "--root", self._sources, "--model", self._sources / self._index["specs"][name]

    def _new_folder(self, *names: str) -> Path:
        folder = self._scratch.joinpath(*names)
        folder.mkdir(parents=True)
        return folder

    def _cases(self, name: str, signature: Path, folder: Path) -> Command:
        """Returns the command that joins the stored cases with new ones from eager PyTorch."""
        stored = self._index["references"].get(name)
        more = ("--references", self._sources / stored) if stored else ()
        files = "--signature", signature, "--output", folder / _CASES
        return _exporter("cases", *self._model(name), *files, *more)

    def _check_tvm_model(self, name: str) -> None:
        shipped, folder = self._kit / "models" / name, self._new_folder("tvm", name)
        (manifest,) = shipped.glob("*.manifest.json")
        self._manifests[name]["tvm"] = manifest
        cases_check = f"tvm: {name} cases"
        self._runner.run(cases_check, self._cases(name, shipped / "signature.json", folder))
        self._replay_tvm(f"tvm: {name}", manifest, folder / _CASES, cases_check)

    def _replay_tvm(self, check: str, manifest: Path, cases: Path, *needs: str) -> None:
        """Replays the cases from C++ as well as Python. Only TVM has a C++ runner in the kit."""
        settings = self._new_folder("settings", check) / "settings.json"
        tolerances = dict.fromkeys(["atol", "min_cosine", "rtol"])
        fields = {"cases": str(cases), "manifest": str(manifest), "tolerances": tolerances}
        settings.write_text(json.dumps(fields | {"update_command": ""}))
        runner = self._kit / self._index["runner"]
        self._runner.run(f"{check} from C++", [runner, settings], needs=needs)
        self._replay(check, manifest, cases, *needs)

    def _replay(self, check: str, manifest: Path, cases: Path, *needs: str) -> None:
        # Only the models get the bad-index check: an operator's integers may not be indices.
        more = [] if "operators" in check else ["--bad-index"]
        command = _probe("replay_cases", manifest, cases, *more)
        self._runner.run(f"{check} from Python", command, needs=needs)

    def _compile_and_check(self, backend: str, name: str, *, tf32: bool = False) -> None:
        check = f"{backend}: {name} in TF32" if tf32 else f"{backend}: {name}"
        folder = self._new_folder(backend, "tf32" if tf32 else name)
        self._runner.run(f"{check} builds", *self._build(backend, name, folder, tf32))
        self._replay(check, folder / _MANIFEST, folder / _CASES, f"{check} builds")
        if not tf32:
            self._manifests[name][backend] = folder / _MANIFEST
            if name == _WRAPPED:
                self._check_wrapper(backend, folder / _MANIFEST, f"{check} builds")

    def _build(self, backend: str, name: str, folder: Path, tf32: bool) -> Iterator[Command]:
        """Yields the exporter commands that Bazel would run to build the artifact."""
        settings: dict[str, object] = {"precision": "tf32"} if tf32 else {}
        suffix, extra = _COMPILERS[backend]
        graph, weights, signature, code = (
            (f"--{each}", folder / each) for each in ("graph", "weights", "signature", "code")
        )
        yield _exporter("capture", *self._model(name), *graph, *weights, *signature)
        yield self._cases(name, folder / "signature", folder)
        if backend == "tensorrt":
            edition = "rtx" if importlib.util.find_spec("tensorrt_rtx_bindings") else "classic"
            settings.update(tensorrt=edition, require_full_compilation=False, min_block_size=1)
        extra = [*extra, "--settings", json.dumps(settings)]
        on_gpu = ["--on-gpu", "--cuda-archs"] if self._device == "cuda" else []
        common = "--backend", f"torch_exporter.backends.{backend}", *code, *weights
        yield _exporter("compile", *common, *graph, *signature, *extra, *on_gpu)
        outputs = folder / f"model{suffix}", folder / "model.state.safetensors"
        yield _exporter("link", *common, "--manifest", folder / _MANIFEST, "--outputs", *outputs)

    def _check_wrapper(self, backend: str, inner: Path, inner_check: str) -> None:
        folder = self._new_folder(backend, "wrapper")
        check = f"{backend}: {_WRAPPED} in TorchScript"
        files = "--output", folder / "model.pt", "--manifest", folder / _MANIFEST
        more = "--signature", folder / "signature", "--artifact", "inner", inner
        script = _exporter("script", *self._model("wrapper"), "--mode", "script", *files, *more)
        cases = self._cases("wrapper", folder / "signature", folder)
        self._runner.run(f"{check} builds", script, cases, needs=[inner_check])
        self._replay(check, folder / _MANIFEST, folder / _CASES, f"{check} builds")


def _exporter(command: str, *arguments: str | Path) -> Command:
    return *_PYTHON, "torch_exporter", command, "--verbose", *arguments


def _probe(*arguments: str | Path) -> Command:
    return *_PYTHON, "gpu_kit.probes", *arguments
