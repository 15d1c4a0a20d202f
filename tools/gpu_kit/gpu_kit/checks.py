"""What the kit checks. Each model is a folder with its spec, signature and TVM artifact."""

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
# Of each back end that compiles on this host: its artifact's suffix, and its own arguments.
_COMPILERS = {"aoti_cuda": (".pt2", ["--cpu", "x86-64"]), "tensorrt": (".pt", [])}


class Checks:
    def __init__(self, kit: Path, scratch: Path, runner: Runner) -> None:
        self._kit, self._scratch, self._runner = kit, scratch, runner
        self._index = json.loads((kit / "index.json").read_bytes())
        self._is_for_gpu = self._index["device"] == "cuda"
        self._manifests: dict[str, dict[str, Path]] = {name: {} for name in self._index["models"]}
        # Inductor and Triton use the host's CUDA toolkit.
        if nvcc := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
            os.environ.setdefault("CUDA_HOME", str(Path(nvcc).resolve().parents[1]))

    def of_correctness(self) -> Iterator[_Job]:
        """Yields independent jobs, the longest first."""
        for backend in _COMPILERS:
            if reason := self._why_not(backend):
                self._runner.add(Row(backend, SKIPPED, reason))
                continue
            for name in self._index["models"]:
                yield functools.partial(self._compile_and_check, backend, name)
            yield functools.partial(self._check_tf32, backend)
        yield functools.partial(self._runner.run, "host", _probe("host"), shows_output=True)
        for name in self._index["models"]:
            yield functools.partial(self._check_tvm_model, name)
        for folder in sorted(self._kit.glob("operators/*")):
            check = f"tvm: operators {folder.name}"
            yield functools.partial(self._replay_tvm, check, folder / _MANIFEST, folder / _CASES)

    def of_speed(self) -> Iterator[_Job]:
        """Yields a job for each model, which times those of its artifacts that are right."""
        for name, manifests in self._manifests.items():
            right = [
                f"{backend}={path}"
                for backend, path in manifests.items()
                if self._runner.has_passed(f"{backend}: {name} from Python")
            ]
            lock, device = self._scratch / "timing.lock", self._index["device"]
            command = _probe("time", *self._model(name), "--lock", lock, "--device", device, *right)
            yield functools.partial(self._runner.run, f"speed: {name}", command, shows_output=True)

    def _why_not(self, backend: str) -> str | None:
        if backend != "tensorrt":
            return None
        if not self._is_for_gpu:
            return "this kit is for the CPU"
        if not importlib.util.find_spec("torch_tensorrt"):
            return "torch_tensorrt is missing"
        (name, *_) = importlib.metadata.packages_distributions()["torch_tensorrt"]
        if not importlib.metadata.version(name).startswith(f"{_TORCH_TENSORRT}."):
            return f"it needs torch_tensorrt {_TORCH_TENSORRT}"
        return None

    def _model(self, name: str) -> Command:
        root = self._kit / "sources"
        return "--root", root, "--model", root / self._index["specs"][name]

    def _folder(self, *names: str) -> Path:
        folder = self._scratch.joinpath(*names)
        folder.mkdir(parents=True)
        return folder

    def _cases(self, name: str, signature: Path, folder: Path) -> Command:
        """The stored cases, and others that this host's eager PyTorch computes on the CPU."""
        stored = self._index["references"].get(name)
        more = ("--references", self._kit / "sources" / stored) if stored else ()
        files = "--signature", signature, "--output", folder / _CASES
        return _exporter("cases", *self._model(name), *files, *more)

    def _check_tvm_model(self, name: str) -> None:
        shipped, folder = self._kit / "models" / name, self._folder("tvm", name)
        (manifest,) = shipped.glob("*.manifest.json")
        self._manifests[name]["tvm"] = manifest
        made = f"tvm: {name} cases"
        self._runner.run(made, self._cases(name, shipped / "signature.json", folder))
        self._replay_tvm(f"tvm: {name}", manifest, folder / _CASES, made)

    def _replay_tvm(self, check: str, manifest: Path, cases: Path, *needs: str) -> None:
        settings = self._folder("settings", check) / "settings.json"
        tolerances = dict.fromkeys(["atol", "min_cosine", "rtol"])
        fields = {"cases": str(cases), "manifest": str(manifest), "tolerances": tolerances}
        settings.write_text(json.dumps(fields | {"update_command": ""}))
        runner = self._kit / self._index["runner"]
        self._runner.run(f"{check} from C++", [runner, settings], needs=needs)
        self._replay(check, manifest, cases, *needs)

    def _replay(self, check: str, manifest: Path, cases: Path, *needs: str) -> None:
        # The operators' integer inputs are not all indices.
        more = [] if "operators" in check else ["--bad-index"]
        command = _probe("replay", manifest, cases, *more)
        self._runner.run(f"{check} from Python", command, needs=needs)

    def _compile_and_check(self, backend: str, name: str) -> None:
        folder, check = self._folder(backend, name), f"{backend}: {name}"
        self._runner.run(f"{check} builds", *self._build(backend, name, folder))
        self._manifests[name][backend] = folder / _MANIFEST
        self._replay(check, folder / _MANIFEST, folder / _CASES, f"{check} builds")
        if name == _WRAPPED:
            self._check_wrapper(backend, folder / _MANIFEST, f"{check} builds")

    def _check_tf32(self, backend: str) -> None:
        folder, check = self._folder(backend, "tf32"), f"{backend}: {_WRAPPED} in TF32"
        commands = self._build(backend, _WRAPPED, folder, precision="tf32")
        self._runner.run(f"{check} builds", *commands)
        self._replay(check, folder / _MANIFEST, folder / _CASES, f"{check} builds")

    def _build(
        self, backend: str, name: str, folder: Path, **settings: object
    ) -> Iterator[Command]:
        suffix, own = _COMPILERS[backend]
        graph, weights, signature, code = (
            (f"--{each}", folder / each) for each in ("graph", "weights", "signature", "code")
        )
        yield _exporter("capture", *self._model(name), *graph, *weights, *signature)
        yield self._cases(name, folder / "signature", folder)
        if backend == "tensorrt":
            edition = "rtx" if importlib.util.find_spec("tensorrt_rtx_bindings") else "classic"
            settings |= {
                "tensorrt": edition,
                "require_full_compilation": False,
                "min_block_size": 1,
            }
        own = [*own, "--settings", json.dumps(settings)]
        on_gpu = ["--on-gpu", "--cuda-archs"] if self._is_for_gpu else []
        common = "--backend", f"torch_exporter.backends.{backend}", *code, *weights
        yield _exporter("compile", *common, *graph, *signature, *own, *on_gpu)
        outputs = folder / f"model{suffix}", folder / "model.state.safetensors"
        yield _exporter("link", *common, "--manifest", folder / _MANIFEST, "--outputs", *outputs)

    def _check_wrapper(self, backend: str, inner: Path, inner_check: str) -> None:
        folder, check = self._folder(backend, "wrapper"), f"{backend}: {_WRAPPED} in TorchScript"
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
