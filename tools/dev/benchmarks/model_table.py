"""Prints the table of real models against back ends: each artifact's size and its worst error."""

import math
import sys
from pathlib import Path

import torch_artifacts
from torch_artifacts.manifest import SUFFIX, Manifest
from torch_artifacts.testing.cases import CaseFile
from torch_artifacts.testing.compare import at_stored_positions
from torch_artifacts.testing.replay import flat_caller


def main() -> None:
    rows: dict[str, dict[str, str]] = {}
    for path in (Path(each) for each in sys.argv[1:] if each.endswith(SUFFIX)):
        model, _, backend = path.name.removesuffix(SUFFIX).partition("_")
        size = sum(file.size for file in Manifest.read(path).files)
        outcome = _worst_error(path, path.with_name(f"{model}.cases.safetensors"))
        rows.setdefault(backend, {})[model] = f"{size / 1e6:.0f} MB, {outcome}"
    models = list(next(iter(rows.values())))
    print(f"| | {' | '.join(models)} |\n{'| --- ' * (len(models) + 1)}|")
    for backend, cells in rows.items():
        print(f"| {backend} | {' | '.join(cells[model] for model in models)} |")


def _worst_error(path: Path, cases: Path) -> str:
    """Returns the worst error over all cases, relative to the output's largest element."""
    try:
        artifact = torch_artifacts.load(path)
    except torch_artifacts.LoadError as error:
        print(f"{path.name}: {error}", file=sys.stderr)
        return "not run"
    errors = []
    for case in CaseFile.read(cases).cases:
        artifact.reset()
        for call in case.calls:
            assert call.inputs is not None
            method = artifact.method(call.method).signature
            outputs = flat_caller(artifact)(method, list(call.inputs.values()))
            for output, expected in zip(outputs, call.outputs, strict=True):
                got, want = at_stored_positions(output, expected), expected.values
                errors.append(float((got - want).abs().max() / want.abs().max()))
    return "NaN" if any(map(math.isnan, errors)) else f"{max(errors):.0e}"


if __name__ == "__main__":
    main()
