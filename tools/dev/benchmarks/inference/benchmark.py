"""Times artifacts with default attributes beside ONNX Runtime and OpenVINO, and prints tables."""

import argparse
import dataclasses
import functools
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy
import tabulate
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import torch_artifacts
from benchmarks.inference import networks, peers
from torch_exporter import quiet

_TABLE = runpy.run_path(str(Path(__file__).with_name("networks.bzl")))
_PEERS = {"ORT": peers.onnx_runtime, "OpenVINO": peers.open_vino}
_INT8 = "_int8"
_TURN_SECONDS = 0.15
_PAUSE_SECONDS = 0.05  # The last engine's threads spin for a while, and then sleep.


@dataclasses.dataclass(frozen=True)
class Row:
    """One network at one size."""

    title: str
    is_held_out: bool
    rounds: Mapping[str, Sequence[float]]  # Each engine's median latency in each round.
    least_seconds: float  # What float32 takes at the FMA peak, or at the memory's bandwidth.
    is_memory_bound: bool

    def seconds(self, engine: str) -> float:
        return statistics.median(self.rounds[engine])

    def speedup(self, artifact: str) -> float:
        """Returns the median of the rounds' speedups over the faster peer of the same precision."""
        peer = min((x + _INT8 * artifact.endswith(_INT8) for x in _PEERS), key=self.seconds)
        return float(numpy.median(numpy.divide(self.rounds[peer], self.rounds[artifact])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machine_limits", type=Path, help="set by the target")
    parser.add_argument("--only", nargs="+", choices=_TABLE["NETWORKS"], help="these networks")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--exports", type=Path, help="a folder that keeps the peers' files")
    options = parser.parse_args()
    measured = subprocess.check_output([options.machine_limits, str(options.threads)])
    options.flops, options.bandwidth = map(float, measured.split())
    print(
        f"FMA peak: {options.flops / 1e9:.0f} GFLOP/s. Memory: {options.bandwidth / 1e9:.0f} GB/s."
    )
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        options.exports = options.exports or Path(scratch)
        rows = [row for name in options.only or _TABLE["NETWORKS"] for row in _rows(name, options)]
    print(_latencies(rows, ""), _latencies(rows, _INT8), _summary(rows), sep="\n\n")


def _rows(name: str, options: argparse.Namespace) -> Iterator[Row]:
    network = _TABLE["NETWORKS"][name]
    torch.manual_seed(0)
    model = getattr(networks, network["factory"])(**network["factory_args"]).eval()
    batches = [getattr(networks, network["inputs"])(**sizes) for sizes in network["sizes"]]
    if not (exports := options.exports / name).exists():
        with quiet.output_discarded():
            peers.export(model, batches, Path(unfinished := tempfile.mkdtemp(dir=exports.parent)))
        os.rename(unfinished, exports)
    artifacts = {
        suffix: torch_artifacts.load(
            options.machine_limits.with_name(f"{name}_{suffix}.manifest.json"),
            threads=options.threads,
        )
        for suffix in _TABLE["ARTIFACTS"]
    }
    for sizes, inputs in zip(network["sizes"], batches, strict=True):
        title = f"{name} {'x'.join(map(str, sizes.values()))}"
        print(f"Timing {title}", file=sys.stderr)
        calls: dict[str, Any] = {x: functools.partial(y, *inputs) for x, y in artifacts.items()}
        for peer, load in _PEERS.items():
            for suffix in ("", _INT8):
                forms = load(exports, inputs, options.threads, is_int8=bool(suffix))
                calls[peer + suffix] = min(forms, key=_turn)
            # The build has validated the artifacts. This shows that the export is right too.
            torch.testing.assert_close(
                torch.as_tensor(calls[peer]()[0]), calls["tvm"](), rtol=1e-3, atol=1e-3
            )
        turns = [[_turn(call) for call in calls.values()] for _ in range(options.rounds)]
        flops, weight_bytes = _work(model, inputs)
        computing, reading = flops / options.flops, weight_bytes / options.bandwidth
        rounds = dict(zip(calls, zip(*turns, strict=True), strict=True))
        yield Row(title, network["held_out"], rounds, max(computing, reading), reading > computing)


def _turn(call: peers.Call) -> float:
    """Returns the median latency of some calls, after one that warms the caches."""
    time.sleep(_PAUSE_SECONDS)
    call()
    times = [time.perf_counter()]
    while times[-1] < times[0] + _TURN_SECONDS:
        call()
        times.append(time.perf_counter())
    return float(numpy.median(numpy.diff(times)))


def _work(model: torch.nn.Module, inputs: peers.Inputs) -> tuple[int, int]:
    """Returns the FLOPs of a call's matmuls and direct convolutions, and their weights' bytes."""
    # The counter does not know the fused kernels of attention and LSTM.
    unfused = sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False)
    with unfused[0], unfused[1], FlopCounterMode(display=False) as counter:
        model(*inputs)
    layers = (each for each in model.modules() if not isinstance(each, torch.nn.Embedding))
    weights = (each for layer in layers for each in layer.parameters(recurse=False))
    return counter.get_total_flops(), sum(each.nbytes for each in weights)


def _latencies(rows: Sequence[Row], suffix: str) -> str:
    def cell(row: Row, engine: str) -> str:
        seconds = row.seconds(engine)
        speedup = f"**{row.speedup(engine):.2f}x** " if engine in _TABLE["ARTIFACTS"] else ""
        return f"{speedup}{seconds * 1e3:.3g} ms, {row.least_seconds / seconds:.0%}"

    engines = [x for x in rows[0].rounds if x.endswith(_INT8) == bool(suffix)]
    cells = [
        [row.title + " (held out)" * row.is_held_out, "memory" if row.is_memory_bound else "FMA"]
        + [cell(row, engine) for engine in engines]
        for row in rows
    ]
    return str(tabulate.tabulate(cells, ["Network", "Bound", *engines], "github"))


def _summary(rows: Sequence[Row]) -> str:
    cells = []
    for title, kinds in {"All": (0, 1), "Profiled": (0,), "Held out": (1,)}.items():
        if chosen := [row for row in rows if row.is_held_out in kinds]:
            speedups = ([row.speedup(x) for row in chosen] for x in _TABLE["ARTIFACTS"])
            figures = (f"{statistics.geometric_mean(x):.2f}x, {min(x):.2f}x" for x in speedups)
            cells.append([title, *figures])
    return str(tabulate.tabulate(cells, ["Mean, worst", *_TABLE["ARTIFACTS"]], "github"))


if __name__ == "__main__":
    main()
