"""The command line of a tvm_module's `.tune` target."""

import argparse
import dataclasses
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

import torch_artifacts
from torch_artifacts import preflight
from torch_artifacts.backends.tvm_process import use_stock_threads
from torch_artifacts.tensors import in_layout
from torch_artifacts.testing.cases import Case, CaseFile
from torch_artifacts.testing.replay import flat_caller
from torch_exporter import backends, errors
from torch_exporter.backends.tvm import as_export_errors
from torch_exporter.backends.tvm.compiling import cpu_target_named
from torch_exporter.backends.tvm.methods import fuse_operators, translate_methods
from torch_exporter.backends.variants import Plan
from torch_exporter.capture import graph_json
from torch_exporter.capture.files import Weights, read_signature
from torch_exporter.capture.narrowing import narrow
from torch_exporter.hardware import cpu_target, runnable_levels
from torch_kernels.ir.schedules import Options, Scheduler, Task
from torch_kernels.tuning import tuner
from torch_kernels.tuning.benchmark import Benchmark, median_seconds
from torch_kernels.tuning.log import Entry, TuningLog

_BACKEND = "torch_exporter.backends.tvm"
_INTERRUPTED = 130


def main(words: Sequence[str] | None = None) -> None:
    arguments = _parser().parse_args(words)
    arguments.log = Path(os.environ.get("BUILD_WORKSPACE_DIRECTORY", ""), arguments.log)
    try:
        with tempfile.TemporaryDirectory(prefix="torch_exporter_") as scratch:
            _tune(arguments, Path(scratch))
    except KeyboardInterrupt:
        print("Interrupted. The same command resumes from the last trial.", file=sys.stderr)
        sys.exit(_INTERRUPTED)
    except errors.ExportError as error:
        sys.exit(errors.explain(error, None))
    except torch_artifacts.LoadError as error:
        sys.exit(str(error))


@as_export_errors()
def _tune(arguments: argparse.Namespace, scratch: Path) -> None:
    whole = read_signature(arguments.signature)
    options = Options.parse(arguments.options, arguments.settings)
    signature = narrow(whole, arguments.dims, arguments.methods)
    levels = [arguments.cpu, *arguments.other_cpus]
    arguments.cpu = _level_to_tune(levels, arguments.level, arguments.log)
    preflight.check_hardware(cpu_target(arguments.cpu), None)
    graph = graph_json.loads(arguments.graph.read_text())
    target = cpu_target_named(arguments.cpu)
    scheduler = Scheduler(target, options, {})
    plan = Plan(signature)
    fuse_operators(fused := plan.graph(graph, is_modified=True), arguments.settings)
    translate_methods(fused, plan.for_back_end(), scheduler, arguments.settings)
    log = _resumed(arguments.log, TuningLog(arguments.cpu, options), scheduler.tasks)
    log.write(arguments.log)

    use_stock_threads(arguments.threads)
    # PyTorch's idle threads would spin on the CPUs that are being timed.
    torch.set_num_threads(1)
    benchmark = Benchmark(
        target, options, arguments.compiler, scratch, arguments.weights.stat().st_size
    )
    done = tuner.trials_in(log)
    print(f"Tuning {len(log.tasks)} tasks for {arguments.cpu}.", flush=True)
    total = max(arguments.trials, done)
    with tqdm(desc="Tuning", unit="trial", initial=done, total=total, disable=None) as bar:

        def after_trial() -> None:
            log.write(arguments.log)
            bar.set_postfix(improved=len(log.schedules()), refresh=False)
            bar.update()

        tuner.tune(log, scheduler.tasks, benchmark, arguments.trials, after_trial)
    if done >= arguments.trials:
        print(f"The log holds {done} trials already. To search further, raise --trials.")
    elif tuner.trials_in(log) < arguments.trials:
        print("No schedule is left to try.")
    print(f"{len(log.schedules())} of {len(log.tasks)} tasks beat their default schedule.")

    attributes = {key: vars(arguments)[key] for key in ("cpu", "compiler", "options", "settings")}
    request = backends.CompileRequest(
        graph, signature, whole, scratch, scratch, scratch, **attributes
    )
    (case,) = CaseFile.read(arguments.examples).cases
    calls = {
        name: _whole_model(dataclasses.replace(request, extra_inputs=inputs), arguments, case)
        for name, inputs in {"before": {}, "after": {"tuning_log": arguments.log}}.items()
    }
    before, after = median_seconds(calls, rounds=20, repeats=3).values()
    print(
        f"Before: {before * 1e3:.3f} ms, with the default schedules and {arguments.threads} threads"
    )
    print(f"After:  {after * 1e3:.3f} ms, {before / after:.2f} times as fast")
    print(f"Wrote {arguments.log}")


def _level_to_tune(levels: Sequence[str], asked: str | None, log: Path) -> str:
    """Returns the level that was asked for, else that of the log, else the best that runs here."""
    if asked and asked not in levels:
        raise errors.ExportError(f"--level is {asked}, but the module has {', '.join(levels)}.")
    runnable = runnable_levels(levels) or levels
    earlier = TuningLog.read(log).cpu if log.exists() else None
    if not asked and earlier in runnable[1:]:
        print(
            f"The log is for {earlier}. To tune what this machine runs, pass --level {runnable[0]}."
        )
        return str(earlier)
    return asked or runnable[0]


def _resumed(path: Path, fresh: TuningLog, tasks: Mapping[str, Task]) -> TuningLog:
    """Returns a log with those entries of the file at `path` that still apply."""
    earlier = TuningLog.read(path) if path.exists() else fresh
    if reason := earlier.target_mismatch([fresh.cpu], fresh.options):
        print(f"Replacing the log: {reason}.")
        earlier = fresh
    kept = {
        name: entry
        for name, entry in earlier.tasks.items()
        if name in tasks and entry.is_valid_for(tasks[name])
    }
    if dropped := len(earlier.tasks) - len(kept):
        print(f"Dropping {dropped} of the log's tasks, which do not fit the model.")
    return dataclasses.replace(fresh, tasks={name: kept.get(name, Entry()) for name in tasks})


def _whole_model(
    request: backends.CompileRequest, arguments: argparse.Namespace, case: Case
) -> Callable[[], None]:
    """Builds the artifact as Bazel would. Returns a function that calls each method once."""
    folder = Path(tempfile.mkdtemp(dir=request.scratch))
    backends.compile(_BACKEND, dataclasses.replace(request, code=folder, scratch=folder))
    files, manifest = [folder / "model.so", folder / "weights"], folder / "model.manifest.json"
    backends.link(_BACKEND, folder, Weights(arguments.weights), files, manifest)
    artifact = torch_artifacts.load(manifest, threads=arguments.threads, verify=False)
    calls = []
    for call in case.calls:
        method, given = request.signature.methods[call.method], call.inputs or {}
        inputs = [in_layout(spec, given[spec.name]) for spec in method.inputs]
        calls.append(functools.partial(flat_caller(artifact), method, inputs))

    def run() -> None:
        artifact.reset()
        for call in calls:
            call()

    return run


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not '{text}'")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tune", description="Searches for faster schedules.")
    parser.add_argument(
        "--trials", type=_positive, default=200, help="total, counting the log's (default: 200)"
    )
    parser.add_argument(
        "--threads", type=_positive, default=torch.get_num_threads(), help="as many as in serving"
    )
    parser.add_argument("--level", help="the CPU level to tune (default: the best that runs here)")
    given = parser.add_argument_group("set by the .tune target, as for `torch_exporter compile`")
    for name in ("graph", "signature", "weights", "examples", "log"):
        given.add_argument(f"--{name}", type=Path, required=True)
    given.add_argument("--cpu", required=True)
    given.add_argument("--other-cpus", nargs="*", default=[])
    given.add_argument("--compiler", default=os.environ.get("CXX", "g++"))
    given.add_argument("--dims", type=json.loads, default={})
    given.add_argument("--methods", type=json.loads, default=[])
    given.add_argument("--options", type=json.loads, default={})
    given.add_argument("--settings", type=json.loads, default={})
    return parser


if __name__ == "__main__":
    main()
