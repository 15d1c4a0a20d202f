"""The command line of an artifact_report: runs the benchmarks, and prints and writes results."""

import argparse
import dataclasses
import json
import os
import platform
import re
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from torch_exporter.model.spec import ModelSpec
from torch_report import page, plan, spans, tables
from torch_report.measuring import Benchmark, Options
from torch_report.plan import Candidate, ReportError, Settings, Workload
from torch_report.results import CandidateResult, Report

# Returns an extra candidate, such as another inference engine. It may write files to the folder.
Peer = Callable[[Settings, Sequence[Workload], Path], Candidate]
_INTERRUPTED_STATUS = 130


def main(arguments: Sequence[str], peers: Sequence[Peer] = ()) -> int:
    """Returns the exit status. The first argument is the rule's settings file."""
    settings = Settings.read(Path(arguments[0]))
    try:
        with tempfile.TemporaryDirectory(prefix="torch_report_") as scratch:
            # Keeps candidates' caches out of the user's home, and stops models from downloading.
            os.environ |= {"HOME": scratch, "HF_HUB_OFFLINE": "1"}
            return _run(settings, arguments[1:], Path(scratch), peers)
    except (ReportError, OSError) as error:
        print(f"{settings.label}: {error}", file=sys.stderr)
        return 1


def _run(settings: Settings, flags: Sequence[str], scratch: Path, peers: Sequence[Peer]) -> int:
    options = _parser(settings).parse_args(flags)
    command = shlex.join(["bazel", "run", settings.label, *(["--", *flags] if flags else [])])
    settings.check()
    workloads = plan.workloads(settings, options.method, options.size or settings.sizes)
    folder = Path(os.environ.get("BUILD_WORKING_DIRECTORY", ""), options.output)
    folder.mkdir(parents=True, exist_ok=True)
    extra = [peer(settings, workloads, scratch) for peer in peers]
    settings = dataclasses.replace(settings, candidates=[*settings.candidates, *extra])
    entries = {x.name: CandidateResult(is_artifact=bool(x.manifest)) for x in settings.candidates}
    report = Report(
        settings.model_name, command, _machine(), options.threads, options.rounds, entries
    )
    report.metric = ModelSpec.read(settings.model).metric
    measuring = Options(
        options.seconds, options.max_noise, options.profile, options.verbose, scratch
    )
    recordings: dict[str, Sequence[spans.Span]] = {}
    report.not_measured = {str(each): "the run was stopped." for each in workloads}
    status, written = 0, []
    try:
        for workload in workloads:
            try:
                recorded = Benchmark(settings, workload, measuring, report).run()
            except ReportError as error:
                report.not_measured[str(workload)] = str(error)
                print(f"{settings.label}: {error}", file=sys.stderr)
                status = 1
                continue
            del report.not_measured[str(workload)]
            recordings |= {f"{name}, {workload}": each for name, each in recorded.items()}
            latest = report.comparisons[-1]
            for table in (tables.latencies(report, latest), *tables.profiles(latest)):
                print(table, end="\n\n", flush=True)
    except KeyboardInterrupt:
        status = _INTERRUPTED_STATUS
    finally:
        # Finished measurements are kept whatever stopped the run, even a closed pipe.
        if report.comparisons:
            written = _write(report, recordings, folder)
    if written:
        print(tables.properties(report), "", *tables.verdict(report), sep="\n")
        print(*(f"Wrote {path}" for path in written), sep="\n")
    return status


def _write(
    report: Report, recordings: Mapping[str, Sequence[spans.Span]], folder: Path
) -> list[Path]:
    def write(name: str, text: str) -> Path:
        (folder / name).write_text(text, encoding="utf-8")
        return folder / name

    written = [write("report.json", json.dumps(report.to_json(), indent=2) + "\n")]
    if recordings:
        written.append(write("trace.json", json.dumps(spans.trace(recordings))))
    return [*written, write("report.html", page.render(report))]


def _machine() -> dict[str, str | None]:
    name = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    isa = torch.backends.cpu.get_cpu_capability()
    return {
        "cpu": f"{name[1] if name else platform.machine()}, {os.cpu_count()} CPUs, {isa}",
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "torch": f"torch {torch.__version__}",
    }


def _parser(settings: Settings) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"bazel run {settings.label} --")
    add = parser.add_argument
    add("--size", type=_parse_sizes, action="append", default=[], help="such as batch=8,tokens=64")
    add("--method", action="append", default=[], help="a method to measure; by default, all")
    cpus = len(os.sched_getaffinity(0))
    add("--threads", type=_positive(int), default=cpus, help=f"by default {cpus}")
    add("--rounds", type=_positive(int), default=10, help="how many turns each candidate gets")
    add("--seconds", type=_positive(float), default=0.3, help="the length of a turn")
    add("--max-noise", type=_positive(float), default=0.25, help="withhold timings that vary more")
    add("--profile", action="store_true", help="add time by operator, and a trace")
    add("--output", type=Path, default=settings.output, help="the folder to write to")
    add("--verbose", action="store_true", help="show what the candidates print")
    return parser


def _parse_sizes(text: str) -> dict[str, int]:
    pairs = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]+)\s*", each) for each in text.split(",")]
    sizes = {pair[1]: int(pair[2]) for pair in pairs if pair}
    if len(sizes) != len(pairs):
        raise argparse.ArgumentTypeError(f"give each dim once, as in batch=8,tokens=64; got {text}")
    return sizes


def _positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < float("inf"):
            raise ValueError(text)
        return kind(text)

    return positive_number
