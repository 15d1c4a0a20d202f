"""Tests that guards are proved, or refuted, over ranges too large to try one size at a time."""

import pytest
import sympy
from scratch_models import captured, with_forward
from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod

from torch_exporter.capture import guard_solver

A, B = sympy.symbols("a b", integer=True, positive=True)
HUGE = {A: range(2, 10**9), B: range(2, 10**9)}


@pytest.mark.parametrize(
    "condition",
    [
        sympy.Ne(A * B, B),
        sympy.Le(A + B, 2 * 10**9),
        sympy.Eq(Min(A, 10**9), A),
        sympy.Eq(Max(1, FloorDiv(A, 2)), FloorDiv(A, 2)),
        sympy.Eq(FloorDiv(A, 2) + FloorDiv(A + 1, 2), A),
        sympy.Eq(FloorDiv(FloorDiv(A + 1, 2) + 1, 2) * B, FloorDiv(A + 3, 4) * B),
        sympy.Ne(Mod(2 * A + 1, 4), 0),
    ],
    ids=str,
)
def test_a_true_condition_is_proved(condition):
    assert guard_solver.counterexample(condition, HUGE) is None


@pytest.mark.parametrize(
    "condition",
    [
        sympy.Ne(A, 123_456_789),
        sympy.Ne(A + B, 1_987_654_321),
        sympy.Ne(Mod(A, 7), 0) | sympy.Lt(A, 999_999_000),
        sympy.Ne(Mod(A, 1_000_003), 0),
        sympy.Eq(Min(A, 999_999_998), A),
    ],
    ids=str,
)
def test_even_a_rare_counterexample_is_found(condition):
    found = guard_solver.counterexample(condition, HUGE)
    assert not condition.subs(found) and all(found[each] in HUGE[each] for each in found)


def test_two_sides_of_an_image_with_a_stride_of_32():
    padded, counted = (FloorDiv(A + n, 32) * FloorDiv(B + n, 32) for n in (31, 63))
    sides = dict.fromkeys([A, B], range(2, 2049))
    assert guard_solver.counterexample(sympy.Ne(Mod(padded, counted), 0), sides) is None


def test_an_undecided_condition_raises(monkeypatch):
    monkeypatch.setattr(guard_solver, "_MAX_STEPS", 40)
    with pytest.raises(guard_solver.Unproven):
        guard_solver.counterexample(sympy.Ne(A * A, 2 * B * B), HUGE)


def variant_ranges(folder, source, dims):
    variants = captured(folder, source, dims=dims).signature.methods["forward"].variants
    return sorted((each.dims["n"].min, each.dims["n"].max) for each in variants)


def test_a_branch_at_one_size_in_a_million_is_found(tmp_path):
    body = "return x + 1 if x.shape[0] == 543_210 else x + 0"
    source, dims = with_forward(body, "torch.zeros(n)", sizes="n"), {"n": (2, 8, 10**6)}
    expected = [(2, 543_209), (543_210, 543_210), (543_211, 10**6)]
    assert variant_ranges(tmp_path, source, dims) == expected
    assert not variant_ranges(tmp_path, source, {"n": (2, 8, 543_209)})


def test_a_branch_at_a_length_of_one_is_found_at_the_top_of_the_range(tmp_path):
    body = "return x + 1 if 128 - x.shape[0] > 1 else x - 1"
    source, dims = with_forward(body, "torch.zeros(n)", sizes="n"), {"n": (2, 8, 127)}
    assert variant_ranges(tmp_path, source, dims) == [(2, 126), (127, 127)]
