"""Decides whether an output agrees with eager PyTorch's, as far as rounding allows."""

from collections.abc import Sequence

import torch

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import (
    ROUNDING_MARGIN,
    Tolerances,
    at_stored_positions,
    mismatch,
)


def disagreement(
    actual: torch.Tensor, expected: Expected, rounded: Sequence[Expected], tolerances: Tolerances
) -> str | None:
    """Returns what is wrong with the output, or None.

    `rounded` holds the same output from runs with simulated rounding errors. An element may miss
    the tolerances if those runs move it about as far.
    """
    problem = mismatch(actual, expected, tolerances)
    want = expected.values
    if not problem or not rounded or actual.dtype != want.dtype:
        return problem
    if any(each.shape != expected.shape for each in rounded):
        return None  # Even the shape depends on rounding.
    if list(actual.shape) != expected.shape:
        return problem
    got = at_stored_positions(actual, expected)
    if not want.is_floating_point():
        unstable = torch.stack([each.values != want for each in rounded]).any(0)
        return None if (got != want).sum() <= unstable.sum() else problem
    if tolerances.quantize:
        return problem  # An error from quantizing counts as much as one from a compiler.

    errors = torch.stack([_distance(each.values, want) for each in rounded]).amax(0)
    explained = _distance(got, want) <= ROUNDING_MARGIN * errors.maximum(
        _typical_error(errors, want)
    )
    # A NaN or an infinity is explained only where a run has one too.
    explained &= (got.isfinite() & want.isfinite()) | errors.isinf()
    corrected = actual.detach().flatten().clone()
    positions = slice(None) if expected.indices is None else expected.indices
    corrected[positions] = torch.where(explained, want, got)
    return mismatch(corrected.view(actual.shape), expected, tolerances)


def _typical_error(errors: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns the upper quartile of the simulated errors, as a few runs may miss one element's.

    Elements of a higher order of magnitude do not count, or a mask of -1e9 would excuse any error.
    """
    orders = values.double().nan_to_num(0, 0, 0).abs().clamp(min=1).log10().ceil()
    typical = torch.zeros_like(errors)
    for order in orders.unique():
        others = errors[orders <= order].nan_to_num(posinf=0)
        typical[orders == order] = others.kthvalue(len(others) * 3 // 4 or 1).values
    return typical


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns 0 between two NaNs or equal infinities, and infinity between either and a number."""
    is_same = (first == second) | (first.isnan() & second.isnan())
    difference = (first.double() - second.double()).abs()
    return torch.where(is_same, 0, difference.nan_to_num(torch.inf, torch.inf))
