"""Generates the submodule that a factory gets for an artifact, with the methods of its model.

TorchScript compiles only source code with plain types, so source is generated from the signature.
"""

import itertools
import keyword
import linecache
import sys
import types
from collections.abc import Iterator, Sequence

import torch

from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import MethodSignature, Signature, TensorSpec
from torch_exporter.packaging.interfaces.names import python_name, python_parameters

HANDLE = "_handle"
_SOURCE = """\
from typing import Any, Dict, List, NamedTuple, Optional, Tuple, Union

import torch
from torch import Tensor


def _from_number(number: Union[int, float], dtype: torch.dtype) -> Tensor:
    if isinstance(number, int):
        return torch.full([], number, dtype=dtype)
    return torch.full([], number, dtype=torch.float64)


def _from_optional(tensor: Optional[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.empty([0], dtype=dtype) if tensor is None else tensor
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
{updates}        return {result}
"""
_NUMBERS = {"bool": "bool", "int64": "int", "float64": "float"}
_DTYPE = "\0"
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
        _flatten(parameter.tree, spellings[parameter.name], inputs, conditions)
    # `_flatten` leaves a place for the dtype, since only the specs know it.
    inputs = [
        x.replace(_DTYPE, f"torch.{spec.dtype}")
        for x, spec in zip(inputs, method.inputs, strict=True)
    ]
    updated = enumerate(method.updated(range(len(inputs))), -len(method.updates))
    message = f"'{method.name}' of an artifact was compiled for other arguments"
    return _METHOD.format(
        name=method.name,
        parameters=declared,
        checks="".join(f"        assert {each}, {message!a}\n" for each in conditions),
        inputs=", ".join(inputs),
        updates="".join(f"        _inputs[{old}].copy_(_outputs[{new}])\n" for new, old in updated),
        result=_unflatten(method.result, enumerate(method.outputs), classes)[0],
    )


def _type(tree: TreeSpec, items: Sequence[str] | None = None) -> str:
    """Returns the pytree's TorchScript type. `items` overrides the types of its children."""
    items = list(map(_type, tree.items)) if items is None else items
    common = items[0] if len(set(items)) == 1 else "Any"
    if tree.kind == "constant":
        return "None" if tree.value is None else type(tree.value).__name__
    if tree.kind == "dict":
        return f"Dict[{type(next(iter(tree.keys), '')).__name__}, {common}]"
    if tree.kind in ("tuple", "namedtuple"):
        return f"Tuple[{', '.join(items) or '()'}]"
    leaves = {"tensor": "Tensor", "optional": "Optional[Tensor]", "number": "Union[int, float]"}
    return (leaves | {"list": f"List[{common}]"}).get(tree.kind, "Any")


def _constant(value: object) -> str:
    return f"float({str(value)!a})" if isinstance(value, float) else ascii(value)


def _flatten(tree: TreeSpec, value: str, inputs: list[str], conditions: list[str]) -> None:
    """Appends an expression for each tensor to `inputs`, and structure checks to `conditions`."""
    if tree.kind == "tensor":
        inputs.append(value)
    elif tree.kind in ("optional", "number"):
        inputs.append(f"_from_{tree.kind}({value}, {_DTYPE})")
    elif tree.kind == "constant":
        conditions.append(f"{value} {'is' if tree.value is None else '=='} {_constant(tree.value)}")
    elif tree.kind in ("dataclass", "record"):
        for key, item in zip(tree.keys, tree.items, strict=True):
            _flatten(item, f"getattr({value}, {key!a})", inputs, conditions)
    else:
        conditions.append(f"len({value}) == {len(tree.items)}")
        keys = tree.keys if tree.kind == "dict" else range(len(tree.items))
        for key, item in zip(keys, tree.items, strict=True):
            _flatten(item, f"{value}[{key!a}]", inputs, conditions)


def _unflatten(
    tree: TreeSpec, outputs: Iterator[tuple[int, TensorSpec]], classes: list[str]
) -> tuple[str, str]:
    """Returns an expression that rebuilds the pytree from `_outputs`, and its type."""
    if tree.kind == "constant":
        return _constant(tree.value), _type(tree)
    if tree.kind in ("tensor", "number"):
        number, spec = next(outputs)
        if tree.kind == "tensor":
            return f"_outputs[{number}]", "Tensor"
        return f"{_NUMBERS[spec.dtype]}(_outputs[{number}])", _NUMBERS[spec.dtype]
    built = [_unflatten(item, outputs, classes) for item in tree.items]
    parts, kinds = [part for part, _ in built], [kind for _, kind in built]
    listed = "".join(f"{part}, " for part in parts)
    if tree.kind in ("tuple", "list"):
        return f"({listed})" if tree.kind == "tuple" else f"[{listed}]", _type(tree, kinds)
    if tree.kind == "dict":
        pairs = (f"{key!a}: {part}" for key, part in zip(tree.keys, parts, strict=True))
        return f"{{{', '.join(pairs)}}}", _type(tree, kinds)
    # TorchScript has no other class with fields.
    names = [f"{x}_" if keyword.iskeyword(x) else x for x in map(python_name, tree.keys)]
    fields = [f"({x!a}, {kind})" for x, kind in zip(names, kinds, strict=True)]
    name = f"_Result{len(classes)}"
    classes.append(f"\n{name} = NamedTuple({name!a}, [{', '.join(fields)}])\n")
    return f"{name}({listed})", name
