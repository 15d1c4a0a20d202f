"""The interface of a back end's exporter, and the steps that all back ends share.

A back end is a module with `compile` and `link`. Its toolchain names it; nothing here does.
"""

import dataclasses
import importlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from torch_artifacts.manifest import File, Manifest
from torch_artifacts.signature import Signature
from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import Graph
from torch_exporter.targets import cpu_target

_BUILD_RECORD = "build.json"


@dataclasses.dataclass(frozen=True)
class CompileRequest:
    graph: Graph
    signature: Signature  # Already narrowed.
    weights: Weights | None  # Given only to a build that cannot do without them.
    cpu: str
    compiler: str
    settings: Mapping[str, Any]  # The rule's own attributes.
    options: Mapping[str, Any]  # The user's, for the underlying compiler.
    code: Path  # The folder to fill. It is all that `link` sees of this step.
    debug_files: Path  # The folder for what helps a person, such as generated source.
    scratch: Path


@dataclasses.dataclass(frozen=True)
class Linked:
    """The manifest's fields of the same names."""

    backend: str
    versions: Mapping[str, str]
    stock_loader: Mapping[str, str]
    details: Mapping[str, Any]


class Backend(Protocol):
    def compile(self, request: CompileRequest) -> None: ...

    def link(
        self, code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]
    ) -> Linked: ...


def compile(backend: str, request: CompileRequest) -> None:
    cpu_target(request.cpu)
    request.code.mkdir(parents=True, exist_ok=True)
    request.debug_files.mkdir(parents=True, exist_ok=True)
    _import(backend).compile(request)
    record = {
        "cpu": request.cpu,
        "precision": request.graph.precision,
        "signature": request.signature.to_json(),
    }
    (request.code / _BUILD_RECORD).write_text(json.dumps(record))


def link(
    backend: str, code: Path, weights: Weights, outputs: Sequence[Path], manifest: Path
) -> None:
    record = json.loads((code / _BUILD_RECORD).read_bytes())
    signature = Signature.from_json(record["signature"])
    linked = _import(backend).link(code, signature, weights, outputs)
    Manifest(
        **vars(linked),
        target=cpu_target(record["cpu"]),
        precision=record["precision"],
        weights=weights.source,
        files=tuple(map(File.of, outputs)),
        signature=signature,
    ).write(manifest)


def _import(backend: str) -> Backend:
    return cast(Backend, importlib.import_module(backend))
