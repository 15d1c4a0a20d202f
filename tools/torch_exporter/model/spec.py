"""Reads a torch_model's attributes. Paths are relative to the root of the model's source tree."""

import ast
import dataclasses
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from torch_artifacts.signature import Dim, MethodSignature
from torch_exporter.errors import ExportError


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    main: str
    factory: str
    module: str = "model"  # The name under which `main` is imported.
    imports: Sequence[str] = ()
    runfiles: bool = False  # Each folder in the root is a repository, and can be imported from.
    factory_args: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    inputs: str | Mapping[str, str] = "get_inputs"
    dims: Mapping[str, Dim] = dataclasses.field(default_factory=dict)
    methods: Sequence[str] = ()
    weights: Sequence[str] = ()
    factory_loads_weights: bool = False  # For a huggingface_model, whose loader renames keys.
    measures_rounding: bool = False  # Whether its cases record how far rounding moves each output.
    rename_keys: Mapping[str, str] = dataclasses.field(default_factory=dict)
    ignore_keys: Sequence[str] = ()
    allow_narrowing: bool = False
    seed: int | None = None
    strict: bool = False
    cases: str | None = None
    calibration: str | None = None
    metric: str | None = None
    max_drop: float = 0.01
    # For a torchscript_module: the spec of each artifact's model, by the factory's keyword.
    submodels: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Self:
        fields = json.loads(path.read_bytes())
        fields["dims"] = {name: Dim(*sizes) for name, sizes in fields.get("dims", {}).items()}
        fields["factory_args"] = _literal(fields.get("factory_args", "{}"))
        # The rule writes these as pairs, since their order matters and Bazel's JSON sorts a dict.
        fields["rename_keys"] = dict(fields.get("rename_keys", {}))
        for key in ("factory", "inputs", "methods", "cases", "calibration", "metric"):
            if fields.get(key):
                fields[key] = _normalized(fields[key])
        return cls(**fields)

    def used_dims(self, methods: Iterable[MethodSignature]) -> dict[str, Dim]:
        """Returns the dims that the inputs use. Raises ExportError if a dynamic one is unused."""
        used = {name for method in methods for name in method.dim_names()}
        for name, dim in self.dims.items():
            if name not in used and dim.min < dim.max:
                raise ExportError(
                    f"no input's shape follows dim '{name}'. Make it a parameter of the inputs "
                    "function and use it in a shape, or remove it from `dims`."
                )
        return {name: dim for name, dim in self.dims.items() if name in used}


def _normalized(names: Any) -> Any:
    """Returns the names in Unicode's NFKC form, to which Python normalizes identifiers."""
    return json.loads(unicodedata.normalize("NFKC", json.dumps(names, ensure_ascii=False)))


def _literal(text: str) -> Any:
    """Parses a Starlark repr. Bazel's JSON would sort dicts and turn tuples into lists."""

    class SpecialFloats(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.AST:
            return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node

    try:
        return ast.literal_eval(SpecialFloats().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError):
        raise ExportError(
            "`factory_args` may hold only numbers, strings, None, lists, tuples and dicts, "
            f"but is {text}"
        ) from None
