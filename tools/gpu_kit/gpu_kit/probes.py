"""The checks that import torch. Each runs in its own process, and prints its result last.

`checks` starts them as `python -m gpu_kit.probes FUNCTION ARGUMENT...`.
"""

import fcntl
import functools
import platform
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.utils.benchmark import Timer

import torch_artifacts
from torch_artifacts.testing.cases import Case, CaseFile
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import flat_caller, replay
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel

_BAD_INDEX = 2**30
_MIN_TIMING_SECONDS = 0.5


def host() -> None:
    gpu = "no GPU"
    if torch.cuda.is_available():
        gpu = f"{torch.cuda.get_device_name()} {torch.cuda.get_device_capability()}"
    print(f"{gpu}, Python {platform.python_version()}, torch {torch.__version__}")


def replay_cases(manifest: str, cases: str, *flags: str) -> None:
    artifact, file = torch_artifacts.load(manifest), CaseFile.read(Path(cases))
    failures = [f"error: {each}" for each in file.problems]
    if "--bad-index" in flags:  # It comes first, so that the cases would notice damaged state.
        failures += _bad_index_failures(artifact, file.cases[0])
    signature, tolerances = artifact.manifest.signature, Tolerances(artifact.manifest.precision)
    for case in file.cases:
        failures += replay(case, signature, flat_caller(artifact), tolerances)
        artifact.reset()
    sys.exit("\n".join(failures) or None)


def _bad_index_failures(artifact: torch_artifacts.Artifact, case: Case) -> list[str]:
    """Checks that tokens outside the vocabulary raise InputError. Integer inputs are tokens."""
    call = case.calls[0]
    inputs = list((call.inputs or {}).values())
    if all(each.is_floating_point() for each in inputs):
        return []
    inputs = [x if x.is_floating_point() else torch.full_like(x, _BAD_INDEX) for x in inputs]
    try:
        flat_caller(artifact)(artifact.manifest.signature.methods[call.method], inputs)
    except torch_artifacts.InputError:
        return []
    return ["error: a bad index raises no InputError"]


def time_model(root: str, spec: str, lock_file: str, device: str, *artifacts: str) -> None:
    """Times each NAME=MANIFEST's first method against eager PyTorch and torch.compile."""
    model = UserModel(ModelSpec.read(Path(spec)), Path(root))
    method, sizes = model.methods[0], {x: dim.typical for x, dim in model.spec.dims.items()}
    inputs = [each.to(device) for each in model.inputs(method, sizes, 0).args]
    eager = getattr(model.module.to(device), method)
    candidates: dict[str, Callable[..., Any]] = {"eager": eager, "compile": torch.compile(eager)}
    for name, _, path in (each.partition("=") for each in artifacts):
        candidates[name] = torch_artifacts.load(path).method(method)
    calls = {name: functools.partial(each, *inputs) for name, each in candidates.items()}
    torch.backends.cudnn.allow_tf32 = False  # The artifacts do not use TF32 either.
    with open(lock_file, "w") as lock, torch.no_grad():
        # All models compile at once, and then each has the machine to itself.
        fcntl.flock(lock, fcntl.LOCK_SH)
        for call in calls.values():
            call()
        fcntl.flock(lock, fcntl.LOCK_UN)
        fcntl.flock(lock, fcntl.LOCK_EX)
        seconds = {name: _median_seconds(call) for name, call in calls.items()}
    eager_time, compiled_time = seconds.pop("eager"), seconds.pop("compile")
    parts = [f"eager {eager_time * 1e3:.3f} ms, torch.compile {compiled_time * 1e3:.3f} ms"]
    parts += [
        f"{name} is {eager_time / each:.2f} and {compiled_time / each:.2f} times as fast"
        for name, each in seconds.items()
    ]
    print("; ".join(parts))


def _median_seconds(call: Callable[[], Any]) -> float:
    # Unlike timeit, torch's timer waits for the GPU.
    timer = Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads())
    return float(timer.blocked_autorange(min_run_time=_MIN_TIMING_SECONDS).median)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
