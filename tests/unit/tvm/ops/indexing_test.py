"""Views, gathers and scatters agree with eager PyTorch, and their indices are checked."""

import pytest
import torch
from scratch_models import with_forward
from scratch_modules import (
    MATRICES,
    MATRIX_DIMS,
    build,
    cpu_only,
    disagreements,
)

import torch_artifacts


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
    assert not disagreements(tmp_path, expressions, MATRICES, dims=MATRIX_DIMS)


def test_indexing(tmp_path):
    expressions = """
        x.gather(1, at), x[:, at], x[:, -1 - at[0]], x.index_select(1, at[0]), F.embedding(at, x.T)
        x.scatter(1, at, 2.0), x.scatter_add(1, at, at.float()), x.index_add(1, at[0], at.float())
        x.scatter_reduce(1, at, at.float(), "amax", include_self=False), x.masked_fill(n > 0, 3)
        x.T.index_put([at[0]], x[:, 0], accumulate=True), x.index_put([n > 0], x.new_ones(()))
        F.one_hot(at % 5, 5), x.where(n > 0, n), F.pad(x, (0, 9)).index_fill(1, at[0], -1)
    """
    assert not disagreements(tmp_path, expressions, MATRICES, dims=MATRIX_DIMS)


def test_empty_tensors_and_scalars(tmp_path):
    expressions = """
        none + 1, none.sum(), none.mean(), none.softmax(1), none.T @ none, none @ x, none.cumsum(0)
        torch.cat([none, x]), one + x, one.sum(), one.softmax(0), one.max(0)[1], one[None], x[0, 0]
        x.diagonal_scatter(x[0, :2], 1), x.diagonal(), x[0] @ x[1], x.as_strided((2, 2), (1, 3), 1)
    """
    inputs = {"none": "torch.zeros(0, 3)", "one": "torch.randn(())", "x": "torch.randn(3, 3)"}
    assert not disagreements(tmp_path, expressions, inputs)


@cpu_only
def test_an_index_out_of_range_is_refused(tmp_path):
    body = (
        "return torch.arange(5.0)[x[0]], nn.functional.embedding(x[1], torch.eye(5)),"
        " torch.zeros(5).scatter(0, x[2], 1.0)"
    )
    built = build(tmp_path, with_forward(body, "torch.randint(1, 5, (3, 3))"))
    for row, wrong in (0, 5), (0, -6), (1, -1), (2, 2**40):
        indices = torch.ones(3, 3, dtype=torch.int64)
        indices[row, 1] = wrong
        with pytest.raises(torch_artifacts.InputError, match="an index is out of range"):
            built.artifact(indices)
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
