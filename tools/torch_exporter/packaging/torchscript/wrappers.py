"""The submodule that a factory gets for an artifact. It is called as the artifact's model is.

TorchScript compiles only source with plain types, so that is written from the signature.
"""

import itertools
import keyword
import linecache
import sys
import types
from collections.abc import Iterator, Sequence

import torch

from torch_artifacts.nesting import Nest
from torch_artifacts.signature import MethodSignature, Signature, TensorSpec
from torch_exporter.packaging.interfaces.names import python_name, python_parameters

HANDLE = "_handle"
_SOURCE = """\
from typing import Any, Dict, List, NamedTuple, Tuple

import torch
from torch import Tensor
{classes}

class Artifact(torch.nn.Module):
    def __init__(self, handle):
        super().__init__()
        self._handle = handle
{methods}"""
_METHOD = """
    def {name}({parameters}):
{checks}        _inputs: List[Tensor] = [{inputs}]
        _outputs = self._handle({name!a}, _inputs)
        return {result}
"""
_NUMBERS = {"bool": "bool", "int64": "int", "float64": "float"}
_modules = itertools.count()


def wrapper(signature: Signature, handle: torch.nn.Module) -> torch.nn.Module:
    classes: list[str] = []
    methods = "".join(_method(each, classes) for each in signature.methods.values())
    source = _SOURCE.format(classes="".join(classes), methods=methods)
    module = types.ModuleType(f"torch_artifact{next(_modules)}")
    module.__file__ = path = f"{module.__name__}.py"
    sys.modules[module.__name__] = module
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec"), vars(module))
    made: torch.nn.Module = module.Artifact(handle)
    return made


def _method(method: MethodSignature, classes: list[str]) -> str:
    spellings, declared = python_parameters(method, _type)
    inputs: list[str] = []
    conditions: list[str] = []
    for parameter in method.parameters:
        _take_apart(parameter.nest, spellings[parameter.name], inputs, conditions)
    message = f"'{method.name}' of an artifact was compiled for other arguments"
    return _METHOD.format(
        name=method.name,
        parameters=declared,
        checks="".join(f"        assert {each}, {message!a}\n" for each in conditions),
        inputs=", ".join(inputs),
        result=_built(method.result, enumerate(method.outputs), classes)[0],
    )


def _type(nest: Nest, items: Sequence[str] | None = None) -> str:
    """`items` has the types of its parts."""
    items = list(map(_type, nest.items)) if items is None else items
    common = items[0] if len(set(items)) == 1 else "Any"
    if nest.kind == "constant":
        return "None" if nest.value is None else type(nest.value).__name__
    if nest.kind == "dict":
        return f"Dict[{type(next(iter(nest.keys), '')).__name__}, {common}]"
    if nest.kind in ("tuple", "namedtuple"):
        return f"Tuple[{', '.join(items) or '()'}]"
    return {"tensor": "Tensor", "list": f"List[{common}]"}.get(nest.kind, "Any")


def _constant(value: object) -> str:
    return f"float({str(value)!a})" if isinstance(value, float) else ascii(value)


def _take_apart(nest: Nest, value: str, inputs: list[str], conditions: list[str]) -> None:
    if nest.kind == "tensor":
        inputs.append(value)
    elif nest.kind == "constant":
        conditions.append(f"{value} {'is' if nest.value is None else '=='} {_constant(nest.value)}")
    elif nest.kind in ("dataclass", "record"):
        for key, item in zip(nest.keys, nest.items, strict=True):
            _take_apart(item, f"getattr({value}, {key!a})", inputs, conditions)
    else:
        conditions.append(f"len({value}) == {len(nest.items)}")
        keys = nest.keys if nest.kind == "dict" else range(len(nest.items))
        for key, item in zip(keys, nest.items, strict=True):
            _take_apart(item, f"{value}[{key!a}]", inputs, conditions)


def _built(
    nest: Nest, outputs: Iterator[tuple[int, TensorSpec]], classes: list[str]
) -> tuple[str, str]:
    """The expression, and its type."""
    if nest.kind == "constant":
        return _constant(nest.value), _type(nest)
    if nest.kind in ("tensor", "number"):
        number, spec = next(outputs)
        if nest.kind == "tensor":
            return f"_outputs[{number}]", "Tensor"
        return f"{_NUMBERS[spec.dtype]}(_outputs[{number}])", _NUMBERS[spec.dtype]
    built = [_built(item, outputs, classes) for item in nest.items]
    parts, kinds = [part for part, _ in built], [kind for _, kind in built]
    listed = "".join(f"{part}, " for part in parts)
    if nest.kind in ("tuple", "list"):
        return f"({listed})" if nest.kind == "tuple" else f"[{listed}]", _type(nest, kinds)
    if nest.kind == "dict":
        pairs = (f"{key!a}: {part}" for key, part in zip(nest.keys, parts, strict=True))
        return f"{{{', '.join(pairs)}}}", _type(nest, kinds)
    # TorchScript has no other class with fields.
    names = [f"{x}_" if keyword.iskeyword(x) else x for x in map(python_name, nest.keys)]
    fields = [f"({x!a}, {kind})" for x, kind in zip(names, kinds, strict=True)]
    name = f"_Result{len(classes)}"
    classes.append(f"\n{name} = NamedTuple({name!a}, [{', '.join(fields)}])\n")
    return f"{name}({listed})", name
