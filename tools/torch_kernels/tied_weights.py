"""Stores an embedding table only once, if a matmul uses the same weight, as a tied head does.

The matmul needs the weight packed in panels. A lookup reads few rows, so it can read them from the
panels too, at the cost of a cache line for each element.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

from torch_kernels import packing
from torch_kernels.weight_plan import Step, WeightPlan

_TRANSPOSES = ("aten.permute.default", "aten.t.default", "aten.transpose.int")


@dataclasses.dataclass(frozen=True)
class Panels:
    step: Step  # Its result is (panel, depth, width).
    is_transposed: bool  # Whether the table's rows are the matmul's columns.


def find_panels(plan: WeightPlan, used: Collection[int]) -> dict[int, Panels]:
    """Returns the panels that hold each matrix which is stored both plain and packed."""
    found = {}
    for number in sorted(used):
        if plan.steps[number].get("function") != packing.panels.__name__:
            continue
        source, is_transposed = _operand(plan, number), False
        while source not in used and _is_transpose(plan, source):
            source, is_transposed = _operand(plan, source), not is_transposed
        if source in used and plan.example(Step(source)).dim() == 2:
            found[source] = Panels(Step(number), is_transposed)
    return found


def _operand(plan: WeightPlan, number: int) -> Any:
    return plan.steps[number]["arguments"][0][0]["step"]


def _is_transpose(plan: WeightPlan, number: int) -> bool:
    step = plan.steps[number]
    if step.get("function") not in _TRANSPOSES or plan.example(Step(number)).dim() != 2:
        return False
    _, *axes = step["arguments"][0]
    if step["function"] == "aten.permute.default":
        return bool(axes[0][0] % 2 == 1)
    return not axes or bool(axes[0] % 2 != axes[1] % 2)
