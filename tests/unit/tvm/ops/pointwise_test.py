"""Elementwise operators agree with eager PyTorch, at NaN, infinities and overflow too."""

import pytest
import torch
from scratch_models import with_forward
from scratch_modules import (
    build,
    cpu_only,
    disagreements,
)

import torch_artifacts

SPECIAL = "torch.tensor([nan, inf, -inf, 0.0, -0.0, 1e-30, -1e30, 88.9, -104.5, 0.5, -2.5])"
FLOATS = {
    "x": f"torch.cat([{SPECIAL}, torch.randn(10) * 3])",
    "y": f"torch.cat([{SPECIAL}, torch.randn(2)])[:, None]",
}


def test_nan_and_infinity_come_through(tmp_path):
    expressions = """
        x.relu(), x.clamp(-1, 1), F.hardtanh(x), F.leaky_relu(x), F.hardswish(x), F.elu(x)
        x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y), x.clamp(min=y)
        x * 0, x - x, x / 0, 0 / x, x + y, x / y, x.sign(), x.signbit(), x.round(), x.floor()
        x == y, x != y, x < y, x >= y, x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(0, 1, -1)
        x.exp(), x.erf(), x.tanh(), x.sigmoid(), F.silu(x), F.softplus(x), x.log(), x.rsqrt()
        x.max(), x.amin(), x.argmax(), x[1:].argmin(), x.sum(), x.cumsum(0), x.sort()[0]
        (x + y).softmax(1), (x[3:] + y).log_softmax(1), F.max_pool1d(x[None], 2)
        x.long(), x.int(), x.bool(), x.logical_xor(y), x.pow(2), x.pow(0.5), x.pow(y)
    """
    assert not disagreements(tmp_path, expressions, FLOATS)


@cpu_only
def test_vector_math_is_accurate_to_a_few_units_in_the_last_place(tmp_path):
    allowed = {"exp": 2, "erf": 4, "tanh": 4, "sigmoid": 4}
    sizes = torch.logspace(-20, 1.9, 50_000)
    x = torch.cat([sizes, -sizes, torch.linspace(-6, 6, 100_000)])
    body = f"return {', '.join(f'x.{name}()' for name in allowed)}"
    results = build(tmp_path, with_forward(body, f"torch.randn({len(x)})")).artifact(x)
    for (name, units), result in zip(allowed.items(), results, strict=True):
        exact = getattr(x.double(), name)()
        assert ((result - exact).abs() <= units * 2**-23 * exact.abs()).all(), name


def test_integers(tmp_path):
    expressions = """
        n // m, n % m, n.fmod(m), n.div(m, rounding_mode="trunc"), n / m, n // 3, n % -4
        n * 6364136223846793005 + 1, n.int() * 2**30, n.to(torch.uint8) - 200, -n, n.abs()
        n << m, n >> m, n & m, n | m, n ^ m, ~n, n ** 3, 2 ** m.abs(), n.float() // m, n.half() % m
        (n > 0) ^ (m > 0), (n > 0) == (m > 0), (n > 0) + (m > 0), (n > 0).sum(), (n > 0).max(0)[1]
        n + 0.5, n > 0.5, n.to(torch.int8) + m, n.double().mean(), n[:, None] @ m[None]
        torch.linspace(4.3, 1, 9, dtype=torch.int64), torch.arange(0, 1, 0.1), torch.eye(3)
    """
    inputs = {"n": "torch.randint(-99, 99, (21,))", "m": "torch.randint(-9, 9, (21,)) * 2 + 1"}
    assert not disagreements(tmp_path, expressions, inputs)


@cpu_only
def test_integer_division_by_zero_is_refused(tmp_path):
    built = build(tmp_path, with_forward("return 12 // x", "torch.randint(1, 5, (3,))"))
    with pytest.raises(torch_artifacts.InputError, match="an integer is divided by zero"):
        built.artifact(torch.tensor([1, 0, 2]))
    assert not built.failures()
