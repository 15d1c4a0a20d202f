"""Describes the pytrees of arguments and results, without needing the model's own classes."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from torch_artifacts.axes import ABSENT
from torch_artifacts.errors import InputError

_SEQUENCES = ("tuple", "list")
_FLAT = ("tensor", "number", "optional")
_MISSING = object()


@dataclasses.dataclass(frozen=True)
class TreeSpec:
    """One node in the structure of a pytree, like torch's TreeSpec.

    A `tensor`, a `number` or an `optional` tensor takes the next of the flat tensors, depth first.
    A `constant` has a `value`. A `tuple` or `list` has `items`. A `dict` also has `keys`, and a
    `namedtuple`, `dataclass` or `record` (a Hugging Face output) has `keys` and a `type_name`.
    """

    kind: str
    items: tuple["TreeSpec", ...] = ()
    keys: tuple[Any, ...] = ()
    type_name: str = ""
    value: Any = None

    def to_json(self) -> dict[str, Any]:
        node: dict[str, Any] = {"kind": self.kind}
        if self.kind == "constant":
            # JSON has no infinity, and other languages cannot tell 1.0 from 1.
            is_float = isinstance(self.value, float)
            node |= {"float": repr(self.value)} if is_float else {"value": self.value}
        if self.type_name:
            node["type_name"] = self.type_name
        if self.keys:
            node["keys"] = list(self.keys)
        if self.items:
            node["items"] = [item.to_json() for item in self.items]
        return node

    @classmethod
    def from_json(cls, node: Mapping[str, Any]) -> Self:
        return cls(
            kind=node["kind"],
            items=tuple(cls.from_json(item) for item in node.get("items", ())),
            keys=tuple(node.get("keys", ())),
            type_name=node.get("type_name", ""),
            value=float(node["float"]) if "float" in node else node.get("value"),
        )

    def flatten(self, value: Any, path: str, leaves: list[Any]) -> None:
        """Appends the value's leaves to `leaves`. Raises InputError if its structure differs."""
        if self.kind in _FLAT:
            leaves.append(value)
        elif self.kind == "constant":
            if type(value) is not type(self.value) or repr(value) != repr(self.value):
                is_number = type(self.value) in (int, float) and type(value) in (int, float)
                advice = ". To let it vary, vary it in `inputs` or `cases`" if is_number else ""
                raise InputError(
                    f"'{path}' was compiled as {self.value!r}, got {_describe(value)}{advice}"
                )
        else:
            children = self._children(value, path)
            labels = self.keys or range(len(children))
            for item, label, child in zip(self.items, labels, children, strict=True):
                item.flatten(child, f"{path}.{label}", leaves)

    def build(self, next_tensor: Callable[[], Any]) -> Any:
        """Returns a pytree of this structure, whose leaves come from `next_tensor` in order."""
        if self.kind == "tensor":
            return next_tensor()
        if self.kind == "number":
            return next_tensor().item()
        if self.kind == "optional":
            tensor = next_tensor()
            return None if tuple(tensor.shape) == ABSENT else tensor
        if self.kind == "constant":
            return self.value
        children = [item.build(next_tensor) for item in self.items]
        if self.kind in _SEQUENCES:
            return children if self.kind == "list" else tuple(children)
        if self.kind == "dict":
            return dict(zip(self.keys, children, strict=True))
        return _substitute_class(self.kind, self.type_name, self.keys)(*children)

    def leaves(self) -> list["TreeSpec"]:
        """Returns the nodes that are not containers, depth first."""
        is_leaf = self.kind in (*_FLAT, "constant")
        return [self] if is_leaf else [leaf for item in self.items for leaf in item.leaves()]

    def _children(self, value: Any, path: str) -> Sequence[Any]:
        if self.kind in _SEQUENCES or (self.kind == "namedtuple" and type(value) is tuple):
            if not isinstance(value, tuple | list) or len(value) != len(self.items):
                raise InputError(
                    f"'{path}' must be a {self.kind} of {len(self.items)}, got {_describe(value)}"
                )
            return value
        if self.kind == "dict":
            if not isinstance(value, Mapping) or value.keys() != set(self.keys):
                raise InputError(
                    f"'{path}' must be a dict with keys {list(self.keys)}, got {_describe(value)}"
                )
            return [value[key] for key in self.keys]
        children = [getattr(value, key, _MISSING) for key in self.keys]
        if any(child is _MISSING for child in children):
            raise InputError(
                f"'{path}' must have the fields of {self.type_name}, {list(self.keys)}, "
                f"got {_describe(value)}"
            )
        return children


class Record(dict[str, Any]):
    """Replaces a Hugging Face ModelOutput: a dict of the fields that are not None.

    Every field is also an attribute, and an integer or a slice indexes the values.
    """

    _fields: tuple[str, ...] = ()

    def __init__(self, *values: Any) -> None:
        fields = dict(zip(self._fields, values, strict=True))
        super().__init__({key: value for key, value in fields.items() if value is not None})
        vars(self).update(fields)

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else self.to_tuple()[key]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(dict.values(self))


@functools.cache
def _substitute_class(kind: str, name: str, fields: tuple[str, ...]) -> Callable[..., Any]:
    if kind == "namedtuple":
        return collections.namedtuple(name, fields, rename=True)
    if kind == "dataclass":
        return dataclasses.make_dataclass(name, fields)
    return type(name, (Record,), {"_fields": fields})


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    if value is None or isinstance(value, int | float | str):
        return repr(value)
    return f"a {type(value).__name__}"
