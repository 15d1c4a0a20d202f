"""Measures what an artifact costs a service in memory, threads and time, beside ONNX Runtime."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tabulate
import torch
import tqdm

from benchmarks.runtime import probes, service_models
from torch_artifacts.manifest import Manifest
from torch_exporter import quiet

_HERE, _PRETRAINED = "tools/dev/benchmarks/runtime", "models/pretrained"
_ENGINES = {"tvm": "TVM", "et": "ExecuTorch", "aoti": "AOTInductor", "onnx": "ONNX Runtime"}
_SIZES = {"batch": 1, "tokens": 64, "rows": 2}
_COLD_STARTS = 15


class _WithStateAsArgument(torch.nn.Module):
    """The model Cache for ONNX, which has no state."""

    def forward(self, rows: Any, position: Any, row: Any) -> tuple[torch.Tensor, torch.Tensor]:
        rows = rows.index_copy(0, position, row)
        return rows[position], rows


def _export_to_onnx(folder: Path) -> None:
    def export(name: str, module: torch.nn.Module, *inputs: torch.Tensor, **options: Any) -> None:
        with quiet.output_discarded():
            path = folder / f"{name}.onnx"
            torch.onnx.export(module.eval(), inputs, path, external_data=False, **options)

    importer = torch.package.PackageImporter(f"{_PRETRAINED}/minilm_package.pt")
    ones = [torch.ones(1, _SIZES["tokens"], dtype=torch.int64) for _ in range(3)]
    export("minilm", importer.load_pickle("model", "model.pkl"), *ones)
    wide = service_models.Wide()
    export("wide", wide, wide.get_inputs(2), dynamic_shapes=[{0: "rows"}])
    for megabytes in (1, 256):
        cache = service_models.Cache(megabytes)
        export(f"cache_{megabytes}", _WithStateAsArgument(), cache.rows, *cache.get_inputs())


class _Measurements:
    def __init__(self, onnx_folder: Path) -> None:
        self._onnx_folder = onnx_folder
        # An installed package has its bytecode, and ours would otherwise be compiled at each start.
        self._env = os.environ | {"PYTHONPYCACHEPREFIX": str(onnx_folder / "bytecode")}
        self._env.pop("PYTHONDONTWRITEBYTECODE", None)
        self._cold_starts = self._time_cold_starts()

    def path(self, engine: str, model: str) -> str:
        if engine == "onnx":
            return f"{self._onnx_folder}/{model}.onnx"
        folder = _PRETRAINED if model == "minilm" else _HERE
        return f"{folder}/{model}_{engine}.manifest.json"

    def file_megabytes(self, engine: str, model: str) -> float:
        path = Path(self.path(engine, model))
        sizes = [x.size for x in Manifest.read(path).files] if engine != "onnx" else None
        return (sum(sizes) if sizes else path.stat().st_size) / 1e6

    def probe(self, probe: Callable[..., float], engine: str, model: str = "minilm") -> float:
        arguments = probes.__file__, probe.__name__, self.path(engine, model), json.dumps(_SIZES)
        return self._number_from(sys.executable, *arguments)

    def _number_from(self, *command: str) -> float:
        return float(subprocess.check_output(command, env=self._env, stderr=subprocess.DEVNULL))

    def _time_cold_starts(self) -> dict[str, float]:
        """Returns the median seconds from starting Python to the first result, taking turns."""

        def seconds(engine: str) -> float:
            start = time.time()
            return self.probe(probes.first_result, engine) - start

        turns = [{engine: seconds(engine) for engine in _ENGINES} for _ in range(_COLD_STARTS)]
        return {engine: statistics.median(turn[engine] for turn in turns) for engine in _ENGINES}

    def rows(self) -> Mapping[str, Callable[[str], float | None]]:
        """Returns each row's title, with the function that measures it for an engine."""
        size, probe = self.file_megabytes, self.probe

        def ours(measure: Callable[[str], float]) -> Callable[[str], float | None]:
            return lambda engine: None if engine == "onnx" else measure(engine)

        def in_cc(engine: str) -> float:
            return self._number_from(f"{_HERE}/two_callers", self.path(engine, "minilm"))

        return {
            "Start to first result, s": self._cold_starts.__getitem__,
            "Peak while loading, x the file": lambda x: (
                probe(probes.load_peak, x) / size(x, "minilm")
            ),
            "Forked worker's own memory, MB": lambda x: probe(probes.forked_worker, x),
            "Process's own memory with `mmap`, MB": ours(lambda x: probe(probes.mapped_process, x)),
            "Two callers, x one, Python": lambda x: probe(probes.two_callers, x),
            "Two callers, x one, C++": ours(in_cc),
            "Threads left after 100 callers": lambda x: probe(probes.threads_left, x),
            "CPU time in an idle second, ms": lambda x: probe(probes.idle_cpu, x),
            "Writing a row of 1 MiB of state, us": lambda x: probe(probes.call_time, x, "cache_1"),
            "Writing a row of 256 MiB, us": lambda x: probe(probes.call_time, x, "cache_256"),
            "2 rows of up to 10 million, MB": lambda x: probe(probes.first_call_peak, x, "wide"),
        }


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        _export_to_onnx(Path(folder))
        rows = _Measurements(Path(folder)).rows().items()
        table = [
            [title, *map(measure, _ENGINES)] for title, measure in tqdm.tqdm(rows, disable=None)
        ]
    print(tabulate.tabulate(table, ["", *_ENGINES.values()], "github", ".3g", missingval="-"))


if __name__ == "__main__":
    main()
