"""Finds a module's signature by running it, since torch.export cannot follow its branches."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from torch_artifacts.pytree import TreeSpec
from torch_artifacts.signature import (
    MethodSignature,
    Signature,
    TensorSpec,
    UnknownAxis,
    dtype_name,
)
from torch_artifacts.tensors import flatten_result
from torch_exporter.capture.input_shapes import infer_inputs, spec_of
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.arguments import describe
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel, named_tensors


class _DtypeRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = (each for each in pytree.tree_leaves(result) if isinstance(each, torch.Tensor))
        self.seen.update(dtype_name(each.dtype) for each in tensors)
        return result


def infer(model: UserModel, state: Sequence[TensorSpec]) -> tuple[Signature, set[str]]:
    """Returns the signature, and the dtypes of all results. Calls may change only `state`."""
    eager, recorder = Eager(model, Signature({}, tuple(state), {})), _DtypeRecorder()
    typical = {name: dim.typical for name, dim in model.spec.dims.items()}
    names = {spec.name for spec in state}
    fixed = [(path, x, x._version) for path, x in named_tensors(model.module) if path not in names]
    methods = {}
    for name in model.methods:
        (parameters, inputs), call = infer_inputs(model, name), model.inputs(name, typical, 0)
        with while_doing(f"running '{name}' in eager PyTorch"), torch.no_grad(), recorder:
            value = model.entry_point(name)(*call.args, **call.kwargs)
        for path in (path for path, tensor, version in fixed if tensor._version != version):
            raise ExportError(
                f"'{name}' changes '{path}', which is not a buffer. Keep state in buffers, with "
                "register_buffer."
            )
        result = _with_numbers(describe(value, "output", {}))
        method = MethodSignature(name, parameters, result, inputs, ())
        paths = [path.removeprefix("output." if result.keys else "") for path in _paths(result)]
        if not paths:
            raise ExportError(f"'{name}' returns no tensor. Return one, such as its new state.")
        # Another branch may give other lengths.
        outputs = [
            spec_of(path, tensor.contiguous(), (UnknownAxis(),) * tensor.dim())
            for path, tensor in zip(paths, flatten_result(method, value), strict=True)
        ]
        methods[name] = dataclasses.replace(method, outputs=tuple(outputs))
        eager.reset()
    return Signature(model.spec.used_dims(methods.values()), tuple(state), methods), recorder.seen


def _with_numbers(tree: TreeSpec) -> TreeSpec:
    """Marks each numeric constant as an output, since one call cannot show that it is fixed."""
    if isinstance(tree.value, int | float):
        return TreeSpec("number")
    return dataclasses.replace(tree, items=tuple(map(_with_numbers, tree.items)))


def _paths(tree: TreeSpec, path: str = "output") -> Iterator[str]:
    """Yields the dotted path of each tensor and number in the pytree."""
    if tree.kind in ("tensor", "number"):
        yield path
    for label, item in zip(tree.keys or range(len(tree.items)), tree.items, strict=True):
        yield from _paths(item, f"{path}.{label}")
