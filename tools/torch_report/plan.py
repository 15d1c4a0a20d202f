"""Decides what a report measures: which candidates, on which workloads."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch_artifacts.manifest import Manifest
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.testing.cases import CaseFile
from torch_artifacts.testing.compare import Tolerances
from torch_exporter.capture.files import read_signature
from torch_exporter.references.case_selection import MAX_INPUT_BYTES
from torch_exporter.references.input_generator import input_bytes

EAGER = "eager"


class ReportError(Exception):
    """The report cannot measure what was asked for. The message says why."""


@dataclasses.dataclass(frozen=True)
class Workload:
    method: str
    sizes: Mapping[str, int]

    def __str__(self) -> str:
        sizes = ", ".join(f"{name}={size}" for name, size in self.sizes.items())
        return f"{self.method}({sizes})"


@dataclasses.dataclass(frozen=True)
class Candidate:
    name: str
    runner: str  # A subclass of Runner, as "module:class".
    manifest: Path | None = None  # Only an artifact has a manifest and cases.
    cases: Path | None = None
    device: str = "cpu"

    def skip_reason(self, workload: Workload) -> str | None:
        """Returns why the candidate was not built for the workload, or None if it was."""
        if not self.manifest:
            return None
        signature = Manifest.read(self.manifest).signature
        if workload.method not in signature.methods:
            return f"it was built without '{workload.method}'"
        for name, size in workload.sizes.items():
            dim = signature.dims[name]
            if not dim.min <= size <= dim.max:
                sizes = dim.min if dim.min == dim.max else f"{dim.min} to {dim.max}"
                return f"it was built for {name} {sizes}"
        return None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The rule's attributes. Paths are relative to the runfiles."""

    label: str
    output: str
    model_name: str
    model: Path
    signature: Signature
    candidates: Sequence[Candidate]  # Eager PyTorch comes first.
    sizes: Sequence[Mapping[str, int]]
    tolerances: Mapping[str, Any]
    update_command: str

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_bytes())
        artifacts = [
            Candidate(
                each["name"],
                "torch_report.runners:ArtifactRunner",
                Path(each["manifest"]),
                Path(each["cases"]),
                each["device"],
            )
            for each in fields.pop("artifacts")
        ]
        eager = [Candidate(EAGER, "torch_report.runners:EagerRunner")]
        if any(each.device == "cuda" for each in artifacts):
            eager.append(dataclasses.replace(eager[0], name="eager on the GPU", device="cuda"))
        fields["model"] = Path(fields["model"])
        fields["signature"] = read_signature(Path(fields["signature"]))
        return cls(candidates=[*eager, *artifacts], **fields)

    def check(self) -> None:
        """Raises ReportError if a tolerance names no output, or the references are unusable."""
        if problem := Tolerances("float32", **self.tolerances).problem_with(self.signature):
            raise ReportError(f"{problem}.")
        for path in filter(None, (each.cases for each in self.candidates)):
            if problems := CaseFile.read(path).problems:
                advice = f"To write the references: {self.update_command}"
                raise ReportError("\n".join([*problems, advice]))


def workloads(
    settings: Settings, methods: Sequence[str], sizes: Sequence[Mapping[str, int]]
) -> list[Workload]:
    """Returns each method at each of `sizes`. A dim that is left out gets its typical size."""
    signature = settings.signature
    for name in methods:
        if name not in signature.methods:
            raise ReportError(f"the model has no '{name}'; it has {', '.join(signature.methods)}.")
    for name, size in (pair for each in sizes for pair in each.items()):
        if name not in signature.dims:
            has = ", ".join(signature.dims) or "none"
            raise ReportError(f"the model has no dim '{name}' that varies; it has {has}.")
        if not signature.dims[name].min <= size <= signature.dims[name].max:
            dim = signature.dims[name]
            raise ReportError(f"'{name}' must be from {dim.min} to {dim.max}, got {size}.")
    typical = {name: dim.typical for name, dim in signature.dims.items()}
    found: dict[str, Workload] = {}
    for method in (signature.methods[name] for name in methods or signature.methods):
        for each in sizes or _default_sizes(settings, method):
            own = {name: each.get(name, typical[name]) for name in method.dim_names()}
            workload = Workload(method.name, own)
            found[str(workload)] = workload
    return list(found.values())


def _default_sizes(settings: Settings, method: MethodSignature) -> Iterator[Mapping[str, int]]:
    dims = settings.signature.dims
    smallest = {name: max(dim.min, 1) for name, dim in dims.items()}
    yield smallest
    yield {name: dim.typical for name, dim in dims.items()}
    # These sizes ensure that an artifact with narrowed dims is measured at least once.
    for path in filter(None, (each.manifest for each in settings.candidates)):
        yield {name: dim.typical for name, dim in Manifest.read(path).signature.dims.items()}
    for name in method.dim_names():
        largest = smallest | {name: dims[name].max}  # The build has already run this size.
        if input_bytes(method, largest) <= MAX_INPUT_BYTES:
            yield largest
