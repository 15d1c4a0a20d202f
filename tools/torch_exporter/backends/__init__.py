"""The interface between the exporter and a back end, and how to write a new one.

    graph + signature --compiling.compile--> code folder --linking.link--> artifact + manifest

A back end is a Python package with those two modules, which follow `Compiling` and `Linking` below.
Each step is a build action of its own, so a new checkpoint only links again, unless the rule passes
the weights to `compile`. `linking` must not import the compiler, so it holds the file names that
both use. Either may define `warm_up()`, which a worker calls once, for work that all models share.

A typical `compile` gets each method as an ExportedProgram from `lowering.method_export`, and passes
it to a compiler. It raises ExportError for whatever it cannot compile correctly. `sanity_check`,
`gpus` and `link_helpers` hold what back ends share. A method that has variants reaches a back end
as several methods. Read examples/backend first.

Declare the package to Bazel with `torch_backend`, or here in rules/private/backends/table.bzl.
`torch_artifacts.backends` describes the loader that runs its artifacts.
"""

import dataclasses
import functools
import importlib
import json
import shutil
import tempfile
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from torch_artifacts.manifest import File, Manifest, Target, sha256_of
from torch_artifacts.signature import PRECISIONS, Signature
from torch_artifacts.testing.cases import Case
from torch_exporter.backends import keep_float
from torch_exporter.backends.variants import Plan
from torch_exporter.capture.cuts import RangeError
from torch_exporter.capture.files import Weights
from torch_exporter.capture.graph import Graph
from torch_exporter.errors import ExportError
from torch_exporter.hardware import Gpus, cpu_target
from torch_exporter.model.user_model import UserModel

_BUILD_RECORD = "build.json"


@dataclasses.dataclass(frozen=True)
class CompileRequest:
    graph: Graph
    signature: Signature  # The model's, narrowed by the rule's `dims` and `methods`.
    model_signature: Signature
    code: Path  # The folder to fill. It is all that `link` sees of this step.
    debug_files: Path  # The folder for files to read when debugging, such as generated source.
    scratch: Path
    cache: Path | None = None  # A persistent folder, for files that depend only on the SDK.
    cpu: str | None = None  # None if the artifact holds no machine code.
    other_cpus: Sequence[str] = ()  # The artifact's other CPU levels, which share its weights.
    cuda_archs: Sequence[int] | None = None  # None for the CPU. Empty leaves it to the back end.
    compiler: str = "g++"
    # The rule's own attributes, and the user's settings for the underlying compiler.
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    extra_inputs: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # By name.
    extra_outputs: Mapping[str, Path] = dataclasses.field(default_factory=dict)  # By output group.
    # These four are set only if the rule lists them in `compile_inputs`, as each causes recompiles.
    weights: Weights | None = None
    examples: Sequence[Case] = ()
    calibration: Sequence[Case] = ()
    model: UserModel | None = None
    # If set, skip checks of results and of useless settings: `.debug` compiles faulty subgraphs.
    is_for_debugging: bool = False

    @property
    def is_for_gpu(self) -> bool:
        return self.cuda_archs is not None

    @property
    def runs_original_code(self) -> bool:
        """Whether the artifact holds the model's own classes, and so needs no variants."""
        return bool(self.settings.get("preserve_structure"))

    def require_weights(self) -> Weights:
        if not self.weights:
            raise ExportError("This back end builds the weights into the code. Pass --weights.")
        return self.weights

    def require_known_options(self, known: Collection[str]) -> None:
        for key in sorted(self.options.keys() - set(known)):
            choices = ", ".join(known) or "none"
            raise ExportError(f"`options`: '{key}' is unknown. This back end takes: {choices}.")

    @property
    def precision(self) -> str:
        """The least precise float type that the artifact computes in."""
        asked = (self.settings.get("precision"), self.graph.precision)
        return next((x for x in PRECISIONS if x in asked), self.graph.precision)


@dataclasses.dataclass(frozen=True)
class Linked:
    """The fields of the manifest that a back end provides."""

    backend: str  # The name that chooses the runtime's loader.
    versions: Mapping[str, str]  # The libraries that made the artifact.
    stock_loader: Mapping[str, str]  # For each method, Python that calls it without our runtime.
    details: Mapping[str, Any]  # Any JSON that the back end's loader needs.
    roles: Sequence[str] = ("code", "weights", "state")  # The role of each output, in order.


@dataclasses.dataclass(frozen=True)
class CpuVariant:
    """What compiling for a further CPU level has made. It shares the lowest level's weights."""

    code: Path
    output: Path | None = None  # The file for its code, unless that goes into the main file.


class Compiling(Protocol):
    def compile(self, request: CompileRequest) -> Gpus | None:
        """Fills `request.code`. Returns the GPUs that the code runs on, if it needs one."""


class Linking(Protocol):
    def link(
        self, code: Path, signature: Signature, weights: Weights, outputs: Sequence[Path]
    ) -> Linked:
        """Writes `outputs`, one for each of the back end's suffixes, from the code folder.

        If the rule builds several CPU levels, it also gets `variants`, a CpuVariant by level. It
        lists those that it has included in the details' "cpu_levels", each with the details that
        replace the lowest level's.
        """


def warm_up(backend: str, module: str) -> None:
    """Imports the back end's "compiling" or "linking", and calls its `warm_up` if it has one."""
    getattr(importlib.import_module(f"{backend}.{module}"), "warm_up", lambda: None)()


def compile(backend: str, request: CompileRequest) -> None:
    """Runs the back end's `compile`, and records what `link` needs for the manifest."""
    host = cpu_target(request.cpu)
    compiling = cast(Compiling, importlib.import_module(f"{backend}.compiling"))
    if not request.is_for_debugging:
        keep_float.require_matches(request.settings, request.graph)
    plan, first_error = Plan(request.signature), None
    while True:
        request.code.mkdir(parents=True, exist_ok=True)
        request.debug_files.mkdir(parents=True, exist_ok=True)
        try:
            gpus = compiling.compile(_with_variants_as_methods(request, plan, bool(first_error)))
            break
        except RangeError as error:
            # The compiler's own code branches on a size, so each side is compiled separately.
            first_error = first_error or error
            cut = error.cut if request.graph.copy_of else None
            if not cut or not plan.split(cut):
                raise first_error from None
    signature = plan.for_manifest()
    if request.runs_original_code:
        methods = {x: dataclasses.replace(y, variants=()) for x, y in signature.methods.items()}
        signature = dataclasses.replace(signature, methods=methods)
    record = {
        "target": dataclasses.asdict(gpus.as_target(host) if gpus else host),
        "precision": request.precision,
        "quantize": request.settings.get("quantize") or None,
        "signature": signature.to_json(),
    }
    (request.code / _BUILD_RECORD).write_text(json.dumps(record))


def _with_variants_as_methods(
    request: CompileRequest, plan: Plan, is_retry: bool
) -> CompileRequest:
    signature = plan.for_back_end()
    if signature == request.signature or request.runs_original_code:
        return request
    calibrated = {call.method for case in request.calibration for call in case.calls}
    if signature.state and (missing := calibrated - request.signature.methods.keys()):
        raise ExportError(
            f"`calibration` calls {', '.join(sorted(missing))}, which a model with variants must "
            "then list in `methods`."
        )
    # Quantization needs to see each variant run.
    calls = functools.partial(plan.calls, for_each_variant=bool(request.settings.get("quantize")))
    return dataclasses.replace(
        request,
        graph=plan.graph(request.graph, is_modified=is_retry),
        signature=signature,
        model_signature=signature,
        scratch=Path(tempfile.mkdtemp(dir=request.scratch)) if is_retry else request.scratch,
        examples=calls(request.examples),
        calibration=calls(request.calibration),
    )


def link(
    backend: str,
    code: Path,
    weights: Weights,
    outputs: Sequence[Path],
    manifest: Path,
    assets: Mapping[str, Path] | None = None,
    variants: Mapping[str, CpuVariant] | None = None,
) -> None:
    """Writes the artifact. `assets` are files to copy, by their paths from the manifest."""
    record = json.loads((code / _BUILD_RECORD).read_bytes())
    signature = Signature.from_json(record["signature"])
    compiled = signature.with_variants_as_methods()
    linking = cast(Linking, importlib.import_module(f"{backend}.linking"))
    variants = {cpu: x for cpu, x in (variants or {}).items() if x.output or _agrees(x, record)}
    more: dict[str, Any] = {"variants": variants} if variants else {}
    linked = dict(vars(linking.link(code, compiled, weights, outputs, **more)))
    roles = {path.name: role for path, role in zip(outputs, linked.pop("roles"), strict=False)}
    levels = {cpu: cpu_target(cpu).cpu_features for cpu in linked["details"].get("cpu_levels", ())}
    own_files = [
        File.of(manifest.parent, x.output.name, "code", cpu)
        for cpu, x in variants.items()
        if x.output
    ]
    for name, source in (assets or {}).items():
        (manifest.parent / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, manifest.parent / name)
        roles[name] = "asset"
    Manifest(
        **linked,
        target=Target(**record["target"] | {"variants": levels}),
        precision=record["precision"],
        quantize=record["quantize"],
        weights=weights.source | {"sha256": sha256_of(weights.path)},
        files=(*(File.of(manifest.parent, name, role) for name, role in roles.items()), *own_files),
        signature=signature,
    ).write(manifest)


def _agrees(variant: CpuVariant, record: Mapping[str, Any]) -> bool:
    """Returns whether its compiler split the dims as the lowest level's did, as it must have."""
    own = json.loads((variant.code / _BUILD_RECORD).read_bytes())
    return bool(own["signature"] == record["signature"])
