"""Decides whether an output agrees with eager PyTorch's, as far as rounding allows."""

from collections.abc import Sequence

import torch

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, at_stored_positions, mismatch

# How many times the simulated error an artifact may have.
_MARGIN = 4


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
        return None  # Rounding decides even the shape.
    if list(actual.shape) != expected.shape:
        return problem
    got = at_stored_positions(actual, expected)
    if not want.is_floating_point():
        unstable = torch.stack([each.values != want for each in rounded]).any(0)
        return None if (got != want).sum() <= unstable.sum() else problem
    if tolerances.is_quantized:
        return problem  # A model that int8 spoils is as wrong as one that a compiler spoils.

    moved = torch.stack([_distance(each.values, want) for each in rounded]).amax(0)
    explained = _distance(got, want) <= _MARGIN * moved.maximum(_usual_movement(moved, want))
    # A NaN or an infinity is explained only where a run has one too.
    explained &= (got.isfinite() & want.isfinite()) | moved.isinf()
    corrected = actual.detach().flatten().clone()
    positions = slice(None) if expected.indices is None else expected.indices
    corrected[positions] = torch.where(explained, want, got)
    return mismatch(corrected.view(actual.shape), expected, tolerances)


def _usual_movement(moved: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Returns, for each element, how far most others move, since a few runs may miss one by chance.

    Elements of a higher order of magnitude do not count, or a mask of -1e9 would excuse any error.
    """
    orders = values.double().nan_to_num(0, 0, 0).abs().clamp(min=1).log10().ceil()
    usual = torch.zeros_like(moved)
    for order in orders.unique():
        others = moved[orders <= order].nan_to_num(posinf=0)
        usual[orders == order] = others.kthvalue(len(others) * 3 // 4 or 1).values
    return usual


def _distance(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """Returns 0 between two NaNs or equal infinities, and infinity between either and a number."""
    is_same = (first == second) | (first.isnan() & second.isnan())
    difference = (first.double() - second.double()).abs()
    return torch.where(is_same, 0, difference.nan_to_num(torch.inf, torch.inf))
