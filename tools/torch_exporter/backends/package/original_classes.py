"""Packages the model's own classes, with the source of all that its Bazel deps provide."""

import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import torch
import torch.package

from torch_artifacts.tensors import in_layout
from torch_exporter.backends import CompileRequest
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.user_model import UserModel

_MAX_MODULES_SHOWN = 15
_RUN_EXAMPLES = """
import sys, torch.package
importer = torch.package.PackageImporter(sys.argv[1])
model = importer.load_pickle("model", "model.pkl")
for name, (args, kwargs) in importer.load_pickle("model", "example_inputs.pkl").items():
    with torch.no_grad():
        (model if name == "forward" else getattr(model, name))(*args, **kwargs)
"""


class _Exporter(torch.package.PackageExporter):
    def _get_source_of_module(self, module: ModuleType) -> str | None:
        # Under Bazel, most packages are folders without an __init__.py.
        is_namespace = hasattr(module, "__path__") and not getattr(module, "__file__", None)
        return "" if is_namespace else super()._get_source_of_module(module)


def write(request: CompileRequest, output: Path) -> None:
    model = request.model
    if not model:
        raise ExportError("`preserve_structure` needs --model.")
    examples = {}
    for call in (call for case in request.examples for call in case.calls):
        assert call.inputs is not None
        method = request.signature.methods[call.method]
        inputs = map(in_layout, method.inputs, call.inputs.values())
        arguments = model.inputs(call.method, model.smallest_sizes, 0).with_inputs(method, inputs)
        examples[call.method] = arguments.args, dict(arguments.kwargs)

    extern, mock = (request.settings.get(key, []) for key in ("extern", "mock"))
    with (
        while_doing("packaging the model's classes"),
        output.open("wb") as stream,
        _Exporter(stream) as exporter,
    ):
        exporter.mock(_with_submodules(mock))
        exporter.extern(_with_submodules([*extern, *_needed_by_torch()]))
        exporter.intern(_with_submodules(_provided_by(model)))
        exporter.save_pickle("model", "model.pkl", model.module)
        exporter.save_pickle("model", "example_inputs.pkl", examples)
        _require_all_bundled(exporter)
    _require_self_contained(output, model.import_roots if extern else [], request.scratch)


def _with_submodules(patterns: Iterable[str]) -> list[str]:
    """Extends each pattern to submodules, whose absence would show only when the archive loads."""
    return [f"{pattern}.**" for pattern in patterns]


def _needed_by_torch() -> list[str]:
    requirements = importlib.metadata.requires("torch") or []
    names = (re.split(r"[^\w-]", each)[0] for each in requirements if "extra ==" not in each)
    return [name.replace("-", "_") for name in names]


def _provided_by(model: UserModel) -> set[str]:
    """Returns the top-level modules and packages of the model's own code and its `deps`."""
    roots = filter(os.path.isdir, model.import_roots)
    names = (entry.removesuffix(".py") for root in roots for entry in os.listdir(root))
    return {model.main.__name__.partition(".")[0], *filter(str.isidentifier, names)}


def _require_all_bundled(exporter: torch.package.PackageExporter) -> None:
    graph = exporter.dependency_graph
    problems: dict[str, str] = {}
    for name, info in graph.nodes.items():
        if "error" in info:
            importer = next(iter(graph.predecessors(name)), "the model")
            why = "is native code" if "EXTENSION" in info["error"].name else "is not in `deps`"
            problems.setdefault(name.partition(".")[0], f"  {name} {why}; {importer} imports it")
    if problems:
        shown = list(problems.values())[:_MAX_MODULES_SHOWN]
        raise ExportError(
            "\n".join(["These modules cannot be bundled:", *shown])
            + f"\nOf {sorted(problems)}, put in `mock` those that running the model does not "
            "need, and in `extern` those that will be installed beside it."
        )


def _require_self_contained(archive: Path, import_roots: Iterable[str], scratch: Path) -> None:
    """Runs the archive in a new process, and raises if it needs a mocked module or a data file."""
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), *import_roots])
    result = subprocess.run(
        [sys.executable, "-c", _RUN_EXAMPLES, archive.absolute()],
        cwd=scratch,
        env={**os.environ, "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise ExportError(
            "\n".join(["The archive does not run on its own:", *result.stderr.splitlines()[-6:]])
            + "\nIt holds no data files and nothing in `mock`. Move what it needs to `extern`, or "
            "leave `preserve_structure` off."
        )
