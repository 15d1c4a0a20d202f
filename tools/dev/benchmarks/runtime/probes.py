"""Takes one measurement of one engine, in a process of its own: `probes.py PROBE FILE SIZES`.

It imports the engine only within `load`, and never torch unless the engine needs it.
"""

import json
import os
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Call = Callable[[], Any]
_MB = 1e6
_SECONDS_PER_TURN, _TURNS = 0.5, 9
_kept: list[Call] = []  # Unloading a model could end its threads.


def load(path: str, sizes: dict[str, int], threads: int | None = None, **options: Any) -> Call:
    """Loads an artifact or an ONNX file, and returns a function that calls it on arrays of ones."""
    import numpy

    if path.endswith(".onnx"):
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        feed = {
            each.name: numpy.ones(
                [sizes.get(axis, axis) for axis in each.shape],
                "int64" if "int64" in each.type else "float32",
            )
            for each in session.get_inputs()
        }
        return lambda: session.run(None, feed)
    import torch_artifacts

    method = torch_artifacts.load(path, threads=threads, **options).method("forward")
    inputs = [numpy.ones(spec.shape_at(sizes), spec.dtype) for spec in method.signature.inputs]
    return lambda: method.call_flat(inputs)


def _import_engine(path: str) -> None:
    if path.endswith(".onnx"):
        __import__("onnxruntime")
    else:
        backend = json.loads(Path(path).read_bytes())["backend"]
        __import__(f"torch_artifacts.backends.{backend}")


def _megabytes(file: str, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())
    assert found
    return int(found[1]) * 1024 / _MB


def first_result(path: str, sizes: dict[str, int]) -> float:
    load(path, sizes)()
    return time.time()


def load_peak(path: str, sizes: dict[str, int], then: Callable[[Call], Any] = id) -> float:
    """Returns how many MB the peak memory rises by, while the model loads."""
    _import_engine(path)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak to the present size.
    before = _megabytes("status", "VmRSS")
    then(load(path, sizes))
    return _megabytes("status", "VmHWM") - before


def first_call_peak(path: str, sizes: dict[str, int]) -> float:
    """Returns what `load_peak` does, but with one call after loading."""
    return load_peak(path, sizes, lambda call: call())


def forked_worker(path: str, sizes: dict[str, int]) -> float:
    """Returns the MB that a worker which was forked after loading does not share, after a call."""
    call = load(path, sizes, threads=1)
    if os.fork():
        os.wait()
        os._exit(0)
    call()
    return _megabytes("smaps_rollup", "Private_Dirty")


def mapped_process(path: str, sizes: dict[str, int]) -> float:
    """Returns the MB that loading with `mmap`, and a call, take beside the file's shared pages."""
    _import_engine(path)
    before = _megabytes("status", "RssAnon")
    call = load(path, sizes, threads=1, mmap=True)
    call()
    return _megabytes("status", "RssAnon") - before


def _calls_per_second(call: Call, callers: int) -> float:
    counts, start = [0] * callers, time.perf_counter()

    def keep_calling(index: int) -> None:
        while time.perf_counter() < start + _SECONDS_PER_TURN:
            call()
            counts[index] += 1

    threads = [threading.Thread(target=keep_calling, args=[index]) for index in range(callers)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return sum(counts) / (time.perf_counter() - start)


def two_callers(path: str, sizes: dict[str, int]) -> float:
    """Returns the throughput of two callers as a multiple of one's, each with `threads=1`."""
    call = load(path, sizes, threads=1)
    _calls_per_second(call, 2)
    turns = (_calls_per_second(call, 2) / _calls_per_second(call, 1) for _ in range(_TURNS))
    return statistics.median(turns)


def call_time(path: str, sizes: dict[str, int]) -> float:
    """Returns the mean microseconds of a call. A mean also counts work that few calls do."""
    call = load(path, sizes, threads=1)
    return 1e6 / statistics.mean(_calls_per_second(call, 1) for _ in range(_TURNS))


def threads_left(path: str, sizes: dict[str, int]) -> int:
    """Makes 100 threads that each call once. Returns how many threads loading and they left."""
    _import_engine(path)
    before = len(os.listdir("/proc/self/task"))
    _kept.append(call := load(path, sizes))
    for _ in range(100):
        (caller := threading.Thread(target=call)).start()
        caller.join()
    time.sleep(0.1)
    return len(os.listdir("/proc/self/task")) - before


def idle_cpu(path: str, sizes: dict[str, int]) -> float:
    """Returns the milliseconds of CPU time that the next second takes, after those callers."""
    threads_left(path, sizes)
    before = time.process_time()
    time.sleep(1)
    return 1e3 * (time.process_time() - before)


if __name__ == "__main__":
    probe, file, sizes_text = sys.argv[1:]
    if "aoti" not in file:
        # A service for these engines would have neither installed.
        sys.modules.update(torch=None, cuda=None)  # type: ignore[call-overload]
    print(globals()[probe](file, json.loads(sizes_text)), flush=True)
    os._exit(0)
