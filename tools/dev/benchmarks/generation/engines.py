"""Measures one engine in a process of its own, so that llama.cpp and torch share no OpenMP."""

import concurrent.futures
import multiprocessing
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


def start(load: Callable[..., Engine], *arguments: Any) -> concurrent.futures.Executor:
    """Returns a process that has loaded an engine, and can run the measurements below."""
    spawn = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, spawn, _keep, (load, *arguments))  # type: ignore[arg-type]


def _keep(load: Callable[..., Engine], *arguments: Any) -> None:
    _loaded.append(load(*arguments))


def tvm(path: Path, threads: int) -> Engine:
    import torch_artifacts

    artifact: Any = torch_artifacts.load(path, threads=threads)
    most = artifact.manifest.signature.dims["prompt"].max

    def run(tokens: Sequence[int], position: int) -> Any:
        if len(tokens) == 1:
            return artifact.decode(numpy.array(tokens[0]), numpy.array(position))["logits"]
        for at in range(0, len(tokens), most):
            chunk = numpy.array(tokens[at : at + most])
            outputs = artifact.prefill(chunk, numpy.array(position + at))
        return outputs["logits"]

    return run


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
