"""Operators agree with eager PyTorch, at awkward values and at every size."""

import pytest
import torch
from scratch_models import with_forward
from scratch_modules import build, cpu_only, disagreements

import torch_artifacts

# Neither is a multiple of a vector at its typical size, and both reach 1.
DIMS = {"rows": (1, 3, 9), "columns": (1, 19, 70)}
SPECIAL = "torch.tensor([nan, inf, -inf, 0.0, -0.0, 1e-30, -1e30, 88.9, -104.5, 0.5, -2.5])"
FLOATS = {
    "x": f"torch.cat([{SPECIAL}, torch.randn(10) * 3])",
    "y": f"torch.cat([{SPECIAL}, torch.randn(2)])[:, None]",
}
MATRICES = {
    "x": "torch.randn(rows, columns)",
    "n": "torch.randint(-9, 9, (rows, columns))",
    "at": "torch.randint(columns, (rows, 4))",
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
@pytest.mark.parametrize(
    ("function", "units"), [("exp", 2), ("erf", 4), ("tanh", 4), ("sigmoid", 4)]
)
def test_our_own_functions_are_good_to_a_few_units_in_the_last_place(tmp_path, function, units):
    sizes = torch.logspace(-20, 1.9, 50_000)
    x = torch.cat([sizes, -sizes, torch.linspace(-6, 6, 100_000)])
    source = with_forward(f"return x.{function}()", f"torch.randn({len(x)})")
    result, exact = build(tmp_path, source).artifact(x), getattr(x.double(), function)()
    assert ((result - exact).abs() <= units * 2**-23 * exact.abs()).all()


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


@pytest.mark.parametrize("cpu", [pytest.param("x86-64", marks=cpu_only), "x86-64-v3"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_other_float_types(tmp_path, dtype, cpu):
    expressions = """
        x + 1.5, x * x, x.exp(), F.gelu(x), x.float(), x.sum(1), x.softmax(1), x > 0.1, x @ x.T
        F.layer_norm(x, [40]), self.linear(x), self.conv(x.view(1, 2, 5, 20))
        F.scaled_dot_product_attention(x[None], x[None], x[None])
    """
    members = (
        f"self.linear = nn.Linear(40, 9); self.conv = nn.Conv2d(2, 3, 3); self.to(torch.{dtype})"
    )
    inputs = {"x": f"torch.randn(5, 40).to(torch.{dtype})"}
    assert not disagreements(tmp_path, expressions, inputs, members=members, cpu=cpu)


def test_views(tmp_path):
    expressions = """
        x.T, x.T.flatten(), x.flatten(), x[:, -1], x[-1], x.flip(1), x[None].expand(2, -1, -1)
        torch.cat([x, n, x * 2], 1), torch.stack([x, x + 1], 1), x.repeat(2, 3), x.tril(), x.triu(1)
        F.pad(x, (1, 2, 0, 1), value=7), F.pad(x[None], (2, 2), "replicate"), x.roll(1, 1)
        F.pad(x, (2, 2))[:, 1::2], F.pad(x, (2, 2)).unfold(1, 3, 1), x.repeat_interleave(2, 1)
        x.select_scatter(x[0] + 1, 0, -1), x * x.shape[1], x / x.shape[0] ** 0.5
        torch.arange(x.shape[1]), x.new_ones(x.shape[0] * 2 + 1), x[:0], x[:, :0].sum(1)
        F.pad(x[:, :-1], (1, 0)), F.pad(x.diff(dim=0), (0, 0, 1, 0), value=2)
    """
    assert not disagreements(tmp_path, expressions, MATRICES, dims=DIMS)


def test_reductions(tmp_path):
    expressions = """
        x.sum(), x.sum(0), x.mean(1, True), x.amax(0), x.argmax(1), x.argmin(), x.min(0)[1]
        n.sum(1), n.argmax(0), (n > 7).any(1), (n > -8).all(), x.var(1, correction=0), x.norm(dim=0)
        x.logsumexp(1), x.softmax(0), x.T.softmax(0), x.log_softmax(1), x.cumsum(1), n.cumprod(0)
        x.sort(1)[1], n.sort(dim=1, descending=True, stable=True)[1], x.topk(1)[0], x[:0].mean()
    """
    assert not disagreements(tmp_path, expressions, MATRICES, dims=DIMS)


def test_indexing(tmp_path):
    expressions = """
        x.gather(1, at), x[:, at], x[:, -1 - at[0]], x.index_select(1, at[0]), F.embedding(at, x.T)
        x.scatter(1, at, 2.0), x.scatter_add(1, at, at.float()), x.index_add(1, at[0], at.float())
        x.scatter_reduce(1, at, at.float(), "amax", include_self=False), x.masked_fill(n > 0, 3)
        x.T.index_put([at[0]], x[:, 0], accumulate=True), x.index_put([n > 0], x.new_ones(()))
        F.one_hot(at % 5, 5), x.where(n > 0, n), F.pad(x, (0, 9)).index_fill(1, at[0], -1)
    """
    assert not disagreements(tmp_path, expressions, MATRICES, dims=DIMS)


def test_empty_tensors_and_single_numbers(tmp_path):
    expressions = """
        none + 1, none.sum(), none.mean(), none.softmax(1), none.T @ none, none @ x, none.cumsum(0)
        torch.cat([none, x]), one + x, one.sum(), one.softmax(0), one.max(0)[1], one[None], x[0, 0]
        x.diagonal_scatter(x[0, :2], 1), x.diagonal(), x[0] @ x[1], x.as_strided((2, 2), (1, 3), 1)
    """
    inputs = {"none": "torch.zeros(0, 3)", "one": "torch.randn(())", "x": "torch.randn(3, 3)"}
    assert not disagreements(tmp_path, expressions, inputs)


@cpu_only
def test_a_long_sum_keeps_its_digits(tmp_path):
    module = build(tmp_path, with_forward("return x.sum()", "torch.randn(2**22)")).artifact
    assert module(torch.full([2**22], 0.1)).item() == pytest.approx(0.1 * 2**22, rel=1e-6)


@cpu_only
@pytest.mark.parametrize(
    ("body", "wrong", "message"),
    [
        ("torch.arange(5.0)[x]", 5, "an index is out of range"),
        ("torch.arange(5.0)[x]", -6, "an index is out of range"),
        ("nn.functional.embedding(x, torch.eye(5))", -1, "an index is out of range"),
        ("torch.zeros(5).scatter(0, x, 1.0)", 2**40, "an index is out of range"),
        ("12 // x", 0, "an integer is divided by zero"),
    ],
)
def test_what_eager_refuses_is_refused(tmp_path, body, wrong, message):
    built = build(tmp_path, with_forward(f"return {body}", "torch.randint(1, 5, (3,))"))
    with pytest.raises(torch_artifacts.InputError, match=message):
        built.artifact(torch.tensor([1, wrong, 2]))
    assert not built.failures()


@cpu_only
def test_only_the_branch_that_is_taken_is_checked(tmp_path):
    body = "return torch.cond(x.max() < 5, lambda x: torch.arange(5)[x] * 2, lambda x: -x, (x,))"
    module = build(tmp_path, with_forward(body, "torch.randint(5, (2,))")).artifact
    assert module(torch.tensor([1, 4])).tolist() == [2, 8]
    assert module(torch.tensor([1, 2**40])).tolist() == [-1, -(2**40)]
    with pytest.raises(torch_artifacts.InputError):
        module(torch.tensor([1, -9]))


def test_a_branch_that_is_not_taken_may_misuse_weights(tmp_path):
    members = "self.w = nn.Parameter(torch.randn(3)); self.register_buffer('at', torch.tensor([9]))"
    expression = "torch.cond(x.sum() > 1e9, lambda x: x + self.w[self.at], lambda x: x * 2, (x,))"
    assert not disagreements(tmp_path, expression, {"x": "torch.randn(3)"}, members=members)
