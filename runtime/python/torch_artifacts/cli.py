"""The `torch-artifacts` command, which inspects or verifies an artifact outside Bazel."""

import argparse
import functools
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from torch_artifacts.artifact import Artifact, read_manifest_of
from torch_artifacts.errors import InputError, LoadError
from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import TensorSpec
from torch_artifacts.testing.cases import Case, CaseFile, CasesError
from torch_artifacts.testing.compare import Tolerances
from torch_artifacts.testing.replay import (
    load_every_level,
    on_every_level,
    replay_on,
    why_unsupported,
)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="torch-artifacts")
    commands = parser.add_subparsers(dest="command", required=True)
    inspect = commands.add_parser("inspect", help="summarize the manifest; nothing is loaded")
    verify = commands.add_parser("verify", help="check the files, and load the artifact here")
    for command in (inspect, verify):
        command.add_argument("path", type=Path, help="the artifact or its manifest")
    verify.add_argument("--references", type=Path, help="also replay the model's stored cases")
    verify.add_argument("--device", help="where to run, such as cuda:1")
    for name in ("--rtol", "--atol", "--min-cosine"):
        verify.add_argument(name, type=float, help="a tolerance, as in py_artifact_test")
    options = parser.parse_args(arguments)
    try:
        if options.command == "inspect":
            print("\n".join(_summary(read_manifest_of(options.path))))
            return
        levels = load_every_level(options.path, device=options.device)
        print(f"{options.path} is intact, and loads on {levels[0].device}.")
        if options.references:
            _replay(levels, options)
    except LoadError as error:
        sys.exit(f"error: {error}")


def _summary(manifest: Manifest) -> Iterator[str]:
    def tensors(title: str, specs: Sequence[TensorSpec]) -> Iterator[str]:
        for spec in specs:
            layout = "" if spec.layout == "contiguous" else f" {spec.layout}"
            yield f"{title:10} {spec.name!r}: {spec.dtype} {spec.shape_text()}{layout}"

    target, signature = manifest.target, manifest.signature
    versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
    yield f"back end   {manifest.backend} ({versions})"
    gpus = ", ".join(map(str, target.cuda_archs)) + (" and later" if target.later_gpus else "")
    levels = ", ".join([target.cpu, *target.variants])
    yield f"target     {target.device}, {gpus or levels}"
    yield f"precision  {manifest.quantize or manifest.precision}"
    yield f"weights    from the {manifest.weights['source']}"
    for file in manifest.files:
        yield f"file       {file.name}, {file.size:,} bytes, {file.role}"
    for name, dim in signature.dims.items():
        yield f"dim        {name}: {dim.min} to {dim.max}, typically {dim.typical}"
    yield from tensors("state", signature.state)
    for method in signature.methods.values():
        yield f"method     {method.name}"
        yield from tensors("  input", method.inputs)
        yield from tensors("  output", method.outputs)


def _replay(levels: Sequence[Artifact], options: argparse.Namespace) -> None:
    manifest, passed, failures = levels[0].manifest, 0, list[str]()
    given = options.rtol, options.atol, options.min_cosine
    tolerances = Tolerances(manifest.precision, *given, quantize=manifest.quantize)
    try:
        cases = CaseFile.read(options.references).cases
    except (CasesError, OSError) as error:
        sys.exit(f"error: cannot read {options.references}: {error}")
    for case in cases:
        _require_same_model(case, manifest)
        if reason := why_unsupported(case, manifest.signature):
            print(f"SKIPPED {case.name}: {reason}")
            continue
        try:
            wrong = on_every_level(levels, functools.partial(replay_on, case, tolerances))
        except InputError as error:
            wrong = [f"case '{case.name}': {error}"]
        print("FAILED" if wrong else "PASSED", case.name)
        passed, failures = passed + (not wrong), failures + wrong
    if failures or not passed:
        sys.exit("\n".join(failures) or f"error: no case of {options.references} could be run.")


def _require_same_model(case: Case, manifest: Manifest) -> None:
    for call in case.calls:
        method = manifest.signature.methods.get(call.method)
        if method and call.inputs is not None:
            names = [*call.inputs, *(each.name for each in call.outputs)]
            if names != [spec.name for spec in (*method.inputs, *method.outputs)]:
                sys.exit(f"error: case '{case.name}' has {names}, and so is for another model.")
