"""The ArtifactValidate action: loads an artifact, and compares it with eager PyTorch."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import torch_artifacts
from torch_artifacts import preflight
from torch_artifacts.manifest import Manifest
from torch_artifacts.testing.cases import Case, CaseFile, Expected
from torch_artifacts.testing.compare import Tolerances, mismatch
from torch_artifacts.testing.replay import flat_caller, load_every_level, on_every_level
from torch_exporter.errors import ExportError, listing
from torch_exporter.validation.agreement import disagreement
from torch_exporter.validation.cases import WITH_ROUNDING
from torch_exporter.worker import isolation

_THREADS = 2  # Some bugs show only with several threads.
# A quantized output with fewer elements is compared together with the same output of other calls.
_MIN_UNPOOLED_ELEMENTS = 8
_Results = list[tuple[torch.Tensor, torch.Tensor]]  # The artifact's and eager's, for each call.


def validate(manifest_path: Path, cases: Path, debug_command: str | None, scratch: Path) -> None:
    """Raises ExportError if the artifact is wrong, and LoadError if it needs another CPU."""
    manifest = Manifest.read(manifest_path)
    # Only the child below may start CUDA, which does not survive a fork.
    preflight.check_hardware(dataclasses.replace(manifest.target, device="cpu"), None)
    report = scratch / "report"
    # The artifact runs in a child process, so that a crash is reported with the same advice.
    status, _ = isolation.run(functools.partial(_write_report, manifest_path, cases, report))
    lines = report.read_text().splitlines() if report.exists() else []
    if status:
        lines = [isolation.cause_of_death(-status) if status < 0 else f"it exits with {status}."]
    if not lines:
        return
    advice = [listing("the artifact disagrees with eager PyTorch", lines)]
    if manifest.quantize:
        advice.append(
            f"{manifest.quantize} may be too coarse here. Try `keep_float`, or no `quantize`."
        )
    if debug_command:
        advice.append(f"To find the operator at fault:\n  {debug_command}")
    raise ExportError("\n".join([*advice, "`validate = False` builds it unchecked."]))


def _write_report(manifest: Path, cases: Path, report: Path) -> int:
    try:
        levels = load_every_level(manifest, threads=_THREADS, verify=False)
        lines = on_every_level(
            levels, functools.partial(failures, cases=CaseFile.read(cases).cases)
        )
    except Exception as error:
        lines = [f"it raises {type(error).__name__}: {error}".partition("\n")[0]]
    report.write_text("\n".join(lines))
    return 0


def failures(artifact: torch_artifacts.Artifact, cases: Sequence[Case]) -> Iterator[str]:
    """Yields a line for each wrong output. `cases` are as `cases.make` returns them."""
    manifest, call = artifact.manifest, flat_caller(artifact)
    tolerances = Tolerances(manifest.precision, quantize=manifest.quantize)
    pooled: dict[tuple[str, str], _Results] = collections.defaultdict(list)
    for case in (each for each in cases if not each.name.endswith(WITH_ROUNDING)):
        artifact.reset()
        runs = [each.calls for each in cases if each.name == case.name + WITH_ROUNDING]
        for number, step in enumerate(case.calls):
            assert step.inputs is not None
            outputs = call(manifest.signature.methods[step.method], list(step.inputs.values()))
            for index, (got, want) in enumerate(zip(outputs, step.outputs, strict=True)):
                if manifest.quantize and _is_small_float_output(got, want):
                    pooled[step.method, want.name].append((got.flatten(), want.values))
                    continue
                rounded = [run[number].outputs[index] for run in runs]
                if problem := disagreement(got, want, rounded, tolerances):
                    place = f"case '{case.name}', call {number + 1} ({step.method})"
                    yield f"{place}, output '{want.name}': {problem}"
    for (method, name), results in pooled.items():
        if problem := _pooled_mismatch(name, results, tolerances):
            yield f"all calls of {method}, output '{name}': {problem}"


def _is_small_float_output(got: torch.Tensor, want: Expected) -> bool:
    is_alike = got.dtype == want.values.dtype and list(got.shape) == want.shape
    return is_alike and got.is_floating_point() and 0 < got.numel() < _MIN_UNPOOLED_ELEMENTS


def _pooled_mismatch(name: str, results: _Results, tolerances: Tolerances) -> str | None:
    """Compares all calls' values, first as they are and then centered on each call's mean."""
    got, want = (torch.cat(each) for each in zip(*results, strict=True))
    if (problem := mismatch(got, Expected.of(name, want), tolerances)) or not want.isfinite().all():
        return problem
    sides = zip(*results, strict=True)
    got, want = (torch.cat([x - x.mean() for x in each]) + want.abs().max() for each in sides)
    return mismatch(got, Expected.of(name, want), tolerances)
