"""Measures one engine in a process of its own, so that llama.cpp and torch share no OpenMP."""

import concurrent.futures
import importlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy
from numpy.typing import NDArray

# It reads the tokens from a position on, and returns the logits of the next.
Engine = Callable[[Sequence[int], int], NDArray[Any]]
_DECODED = 32
_loaded: list[Engine] = []
_baseline: list[int] = []


def start(load: Callable[..., Engine], *arguments: Any) -> concurrent.futures.Executor:
    """Returns a process that has loaded an engine, and can run the measurements below."""
    spawn = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, spawn, _keep, (load, *arguments))  # type: ignore[arg-type]


def _keep(load: Callable[..., Engine], *arguments: Any) -> None:
    importlib.import_module("torch_artifacts" if load is Tvm else "llama_cpp")
    _baseline.append(_resident_bytes())
    _loaded.append(load(*arguments))


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def memory() -> int:
    """Returns by how many bytes resident memory has grown since the engine was imported."""
    return _resident_bytes() - _baseline[0]


class Tvm:
    def __init__(self, path: Path, threads: int) -> None:
        import torch_artifacts

        self.artifact: Any = torch_artifacts.load(path, threads=threads)

    def __call__(self, tokens: Sequence[int], position: int, slot: int = 0) -> Any:
        if len(tokens) == 1:
            return self.artifact.decode(*numpy.array([tokens, [position], [slot]]))["logits"][0]
        most = self.artifact.manifest.signature.dims["prompt"].max
        for at in range(0, len(tokens), most):
            inputs = tokens[at : at + most], position + at, slot
            outputs = self.artifact.prefill(*map(numpy.array, inputs))
        return outputs["logits"]


def gain_from_batching(tokens: Sequence[int], length: int, rounds: int) -> float:
    """Returns the tokens a second of eight conversations of about that length, over one's."""
    (engine,), lengths = _loaded, length + 2 * numpy.arange(-4, 4)
    assert isinstance(engine, Tvm)
    for slot, each in enumerate(lengths.tolist()):
        engine(tokens[:each], 0, slot)

    def speed(slots: NDArray[Any]) -> float:
        start = time.perf_counter()
        for positions in (lengths[slots] + step for step in range(_DECODED)):
            engine.artifact.decode(numpy.take(tokens, positions), positions, slots)
        return len(slots) / (time.perf_counter() - start)

    return statistics.median(
        speed(numpy.arange(8)) / speed(numpy.array([4])) for _ in range(rounds)
    )


def tokens_a_second(tokens: Sequence[int], length: int) -> tuple[float, float]:
    """Returns the speed on a prompt of that length, and that of decoding after it."""
    (engine,), first = _loaded, time.perf_counter()
    engine(tokens[:length], 0)
    middle = time.perf_counter()
    for position in range(length, length + _DECODED):
        engine(tokens[position : position + 1], position)
    return length / (middle - first), _DECODED / (time.perf_counter() - middle)


def logits(tokens: Sequence[int]) -> NDArray[Any]:
    """Returns the logits after each of the tokens."""
    return numpy.stack([_loaded[0]([token], at).copy() for at, token in enumerate(tokens)])
