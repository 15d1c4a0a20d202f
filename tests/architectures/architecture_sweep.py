"""Builds each architecture on each back end, checks it against eager, and writes the table."""

from torch_exporter import numerics

numerics.pin()

# ruff: noqa: E402 - torch reads those settings on import
import argparse
import collections
import concurrent.futures
import functools
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import from_torch_nn  # noqa: F401 - these three add the architectures
import from_transformers  # noqa: F401
import from_vision_libraries  # noqa: F401
from architecture import ALL, source_of
from result_table import write_cells
from scratch_artifacts import Built, compiler
from scratch_models import load

from torch_exporter import backends, errors
from torch_exporter.capture.capture import capture
from torch_exporter.worker import isolation

_FILES = {"aoti": ["m.pt2"], "executorch": ["m.pte"], "tvm": ["m.so", "m.weights.safetensors"]}
_BACKENDS = [*_FILES, "tensorrt"]
_SECONDS_FOR_A_STEP = 600


def _in_child(function, folder):
    """Returns "yes", "no" or "FAULT", and the reason. `function` returns what is wrong."""
    report = folder / "report"

    def run():
        signal.alarm(_SECONDS_FOR_A_STEP)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
        try:
            wrong = function()
            report.write_text(f"FAULT {wrong[0]}" if wrong else "yes")
        except errors.ExportError as error:
            text = errors.explain(error, Path("/"))
            report.write_text(f"{'FAULT' if ' is wrong: ' in text else 'no'} {text}")
        return 0

    status, log = isolation.run(run)
    return ("FAULT", log[-1500:]) if status else report.read_text().partition(" ")[::2]


def _build(backend, model, captured, folder):
    """Returns what is wrong with the artifact."""
    folder.mkdir()
    if backend == "tensorrt":
        import scratch_engines

        files = ["m.pt", "m.state.safetensors"]
        request = {"cuda_archs": [86], "settings": {"require_full_compilation": False}}
        make = functools.partial(
            Built.from_capture, folder, model, captured, backend, files, request
        )
        return scratch_engines.failures_on_cpu(scratch_engines.keeping_lowered(make))
    request = {"cpu": "x86-64-v3", "compiler": compiler()}
    built = Built.from_capture(folder, model, captured, backend, _FILES[backend], request)
    # Which boxes a detector keeps can turn on rounding, which only validation allows for.
    return built.failures() if captured.signature.dims else built.validation_failures()


def _try(name, chosen):
    """Captures once, and then builds for each back end in a process of its own."""
    with tempfile.TemporaryDirectory() as path:
        folder, results = Path(path), Path(path, "results")

        def capture_and_build():
            start = time.time()
            model = load(folder, source_of(name), dims=ALL[name].dims, seed=0)
            captured = capture(model)
            _say(name, "capture", start, "yes", f"{len(captured.graph.methods)} graphs")
            for backend in chosen:
                start = time.time()
                signal.alarm(0)
                build = functools.partial(_build, backend, model, captured, folder / backend)
                cell, reason = _in_child(build, folder)
                _say(name, backend, start, cell, reason)
                with results.open("a") as file:
                    print(backend, cell, file=file)

        start = time.time()
        cell, reason = _in_child(capture_and_build, folder)
        if cell != "yes":
            _say(name, "capture", start, cell, reason)
        cells = dict(map(str.split, results.read_text().splitlines())) if results.exists() else {}
    return dict.fromkeys(chosen, cell) | cells


_TERMINAL = os.dup(1)  # A child's own output goes to its log.


def _say(name, step, start, cell, reason):
    os.write(_TERMINAL, f"{name}, {step}, {time.time() - start:.0f} s: {cell} {reason}\n".encode())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the architectures; by default all")
    parser.add_argument("--backends", nargs="*", choices=_BACKENDS, default=_BACKENDS)
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    for name in set(options.names) - ALL.keys():
        parser.error(f"there is no architecture '{name}'")
    for backend in options.backends:
        backends.warm_up(f"torch_exporter.backends.{backend}", "compiling")
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)

    names, fork = options.names or list(ALL), multiprocessing.get_context("fork")
    page = Path(os.environ["BUILD_WORKSPACE_DIRECTORY"], "docs/reference/architectures.md")
    totals = collections.Counter()
    with concurrent.futures.ProcessPoolExecutor(options.jobs, fork) as pool:
        pending = {pool.submit(_try, name, options.backends): name for name in names}
        for done in concurrent.futures.as_completed(pending):
            name, cells = pending[done], done.result()
            about = {"Family": ALL[name].family, "Library": ALL[name].library}
            write_cells(page, "Architecture", {name: about | cells})
            totals.update(cells.items())
    print(dict(totals))
    return int(any(cell == "FAULT" for _, cell in totals))


if __name__ == "__main__":
    sys.exit(main())
