"""The interface of a back end's exporter, and the steps that all back ends share.

A back end is a package with two modules. `compiling.compile` takes a CompileRequest and fills a
folder with code, and `linking.link` joins that folder and the weights into the artifact. They are
imported apart, so that linking does not wait for a compiler's imports. Either may have a
`warm_up()`, for work that is the same for every model. The back end's toolchain names its package.
"""

import dataclasses
import importlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from torch_artifacts.manifest import File, Manifest, Target
from torch_artifacts.signature import PRECISIONS, Signature
from torch_artifacts.testing.cases import Case
from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import Graph
from torch_exporter.hardware import Gpus, cpu_target
from torch_exporter.model.user_model import UserModel

_BUILD_RECORD = "build.json"


@dataclasses.dataclass(frozen=True)
class CompileRequest:
    graph: Graph
    signature: Signature  # Already narrowed.
    model_signature: Signature
    code: Path  # The folder to fill. It is all that `link` sees of this step.
    debug_files: Path  # The folder for what helps a person, such as generated source.
    scratch: Path
    cache: Path | None = None  # A lasting folder, for what depends on the SDK alone.
    cpu: str | None = None  # None if the artifact holds no machine code.
    cuda_archs: Sequence[int] | None = None  # None for the CPU. Empty leaves it to the back end.
    compiler: str = "g++"
    # The rule's own attributes, and the user's settings for the underlying compiler.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extra_inputs: Mapping[str, Path] = dataclasses.field(default_factory=dict)
    extra_outputs: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # By output group.
    # Each of these makes the action run more often, so a rule asks only for what it needs.
    weights: Weights | None = None
    examples: Sequence[Case] = ()
    calibration: Sequence[Case] = ()
    model: UserModel | None = None
    # `.debug` wants wrong results built, and also parts of a graph, which settings may not fit.
    is_for_debugging: bool = False

    @property
    def is_for_gpu(self) -> bool:
        return self.cuda_archs is not None

    @property
    def precision(self) -> str:
        """The coarsest float type that the artifact computes in."""
        asked = (self.settings.get("precision"), self.graph.precision)
        return next((x for x in PRECISIONS if x in asked), self.graph.precision)


@dataclasses.dataclass(frozen=True)
class Linked:
    """The manifest's fields of the same names."""

    backend: str
    versions: Mapping[str, str]
    stock_loader: Mapping[str, str]
    details: Mapping[str, Any]


class Compiling(Protocol):
    def compile(self, request: CompileRequest) -> Gpus | None:
        """Fills `request.code`. Returns the GPUs that the code runs on, if it needs one."""


class Linking(Protocol):
    def link(
        self, code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]
    ) -> Linked: ...


def warm_up(backend: str, module: str) -> None:
    """Imports the back end's "compiling" or "linking", and calls its `warm_up` if it has one."""
    getattr(importlib.import_module(f"{backend}.{module}"), "warm_up", lambda: None)()


def compile(backend: str, request: CompileRequest) -> None:
    host = cpu_target(request.cpu)
    request.code.mkdir(parents=True, exist_ok=True)
    request.debug_files.mkdir(parents=True, exist_ok=True)
    gpus = cast(Compiling, importlib.import_module(f"{backend}.compiling")).compile(request)
    record = {
        "target": dataclasses.asdict(gpus.beside(host) if gpus else host),
        "precision": request.precision,
        "quantize": request.settings.get("quantize") or None,
        "signature": request.signature.to_json(),
    }
    (request.code / _BUILD_RECORD).write_text(json.dumps(record))


def link(
    backend: str, code: Path, weights: Weights, outputs: Sequence[Path], manifest: Path
) -> None:
    record = json.loads((code / _BUILD_RECORD).read_bytes())
    signature = Signature.from_json(record["signature"])
    linking = cast(Linking, importlib.import_module(f"{backend}.linking"))
    linked = linking.link(code, signature, weights, outputs)
    Manifest(
        **vars(linked),
        target=Target(**record["target"]),
        precision=record["precision"],
        quantize=record["quantize"],
        weights=weights.source,
        files=tuple(map(File.of, outputs)),
        signature=signature,
    ).write(manifest)
