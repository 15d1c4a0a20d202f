"""The lengths that a signature can give an axis, besides a plain number."""

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

ABSENT = (0,)  # The shape of the empty tensor that stands for an optional input left out.
_OPERATORS = {"+": operator.add, "*": operator.mul, "//": operator.floordiv}


@dataclasses.dataclass(frozen=True)
class Dim:
    """A size that may differ from call to call. Both bounds are inclusive."""

    min: int
    typical: int
    max: int


@dataclasses.dataclass(frozen=True)
class Axis:
    """An axis of length `scale * dim + offset`."""

    dim: str
    scale: int = 1
    offset: int = 0

    def length(self, size: int) -> int:
        return self.scale * size + self.offset

    def __str__(self) -> str:
        text = self.dim if self.scale == 1 else f"{self.scale}*{self.dim}"
        return f"{text}{self.offset:+d}" if self.offset else text


@dataclasses.dataclass(frozen=True)
class DerivedAxis:
    """An input's axis such as `past + seq` or `n // 2`. Other axes give the sizes of its dims."""

    operator: str
    operands: tuple["DerivedAxis | str | int", "DerivedAxis | str | int"]

    def length(self, sizes: Mapping[str, Any]) -> Any:
        values = (
            x.length(sizes) if isinstance(x, DerivedAxis) else sizes[x] if isinstance(x, str) else x
            for x in self.operands
        )
        return _OPERATORS[self.operator](*values)

    def __str__(self) -> str:
        texts = (f"({x})" if isinstance(x, DerivedAxis) else str(x) for x in self.operands)
        return self.operator.join(texts)


@dataclasses.dataclass(frozen=True)
class UnknownAxis:
    """An output's axis whose length is known only after the call, such as that of `x[mask]`."""

    max: int | None = None  # An upper bound, if one is known.

    def __str__(self) -> str:
        return "?" if self.max is None else f"<={self.max}"


AnyAxis = int | Axis | DerivedAxis | UnknownAxis


def axis_from_json(axis: Any) -> AnyAxis:
    if not isinstance(axis, dict):
        return int(axis)
    if "operator" in axis:
        first, second = (x if isinstance(x, str) else axis_from_json(x) for x in axis["operands"])
        operands: Any = first, second
        return DerivedAxis(axis["operator"], operands)
    return Axis(**axis) if "dim" in axis else UnknownAxis(**axis)
