"""Measures the runtimes' overhead per call, and their load time against the stock loader's."""

import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import torch_artifacts
from torch_artifacts.manifest import SUFFIX

_CALLS_PER_TURN, _ROUNDS, _LOADS = 500, 200, 3
_TIMED_LOAD = """
import sys, time, torch
start = time.perf_counter()
{}(sys.argv[1])
print(time.perf_counter() - start)
"""
_LOADERS = {
    "ours": "import torch_artifacts; torch_artifacts.load",
    "stock": "import torch._inductor; torch._inductor.aoti_load_package",
}


def _median_microseconds(calls: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    turns = [
        {name: timeit.timeit(call, number=_CALLS_PER_TURN) for name, call in calls.items()}
        for _ in range(_ROUNDS)
    ]
    return {x: statistics.median(t[x] for t in turns) / _CALLS_PER_TURN * 1e6 for x in calls}


def _print_call_overhead(package: Path) -> None:
    """Prints our time per call against AOTInductor's bare runner, which checks nothing."""
    artifact = torch_artifacts.load(package)
    method, bare = artifact.method("forward"), torch._C._aoti.AOTIModelPackageLoader
    runner, x = bare(str(package), "model", False, 1, -1), torch.randn(1, 4)
    ours = {"artifact(x)": lambda: artifact(x), "method(x)": lambda: method(x)}
    times = _median_microseconds({"bare": lambda: runner.run([x]), **ours})
    unchecked = times.pop("bare")
    for name, each in times.items():
        print(f"Python, {name}: {each - unchecked:.2f} us more than the {unchecked:.2f} unchecked")


def _load_seconds(loader: str, package: Path) -> float:
    """Returns the load time in a new process that has imported torch and has an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"PYTHONPATH": ":".join(sys.path), "TORCHINDUCTOR_CACHE_DIR": cache}
        env |= {"PATH": "/usr/bin:/bin"}  # The stock loader needs the host's g++.
        command = [sys.executable, "-c", _TIMED_LOAD.format(loader), str(package)]
        return float(subprocess.check_output(command, env=env, stderr=subprocess.DEVNULL))


def main(cc_benchmark: str, *artifact_files: str) -> None:
    (package,) = (Path(each) for each in artifact_files if not each.endswith(SUFFIX))
    subprocess.run([cc_benchmark, package], check=True)
    _print_call_overhead(package)
    turns = [[_load_seconds(each, package) for each in _LOADERS.values()] for _ in range(_LOADS)]
    ours, stock = map(statistics.median, zip(*turns, strict=True))
    print(f"Loading: {ours:.3f} s, {stock / ours:.0f} times as fast as aoti_load_package")


if __name__ == "__main__":
    main(*sys.argv[1:])
