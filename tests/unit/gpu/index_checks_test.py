"""Tests that no bad index reaches a kernel, by running checked graphs in eager, which raises."""

import pytest
import torch
from scratch_models import captured, with_forward

from torch_exporter.lowering import index_checks, method_export
from torch_exporter.lowering.rewriting import RewritingInterpreter

F, LOOPS = "nn.functional", "torch._higher_order_ops"
# For indices into 5 rows: each expression, with valid and invalid index values.
LOOKUPS = {
    f"{F}.embedding(at, x)": ([4], [5, -1]),
    f"{F}.embedding_bag(at[None], x)": ([4], [5, -1]),
    f"{F}.embedding_bag(torch.arange(4), x, at)": ([0, 4], [5, -1]),
    f"{F}.embedding_bag(torch.arange(4), x, torch.cat([at, at[:1] + 2]))": ([2], [3]),
    "x[at]": ([4, -5], [5, -6]),
    "x[None, :, at]": ([3, -4], [4, -5]),
    "x.index_put((at,), x[:2])": ([4, -5], [5, -6]),
    "x.index_select(0, at.int())": ([4], [5, -1]),
    "x.gather(0, at[:, None])": ([4], [5, -1]),
    "x.scatter(0, at[:, None], 2.0)": ([4], [5, -1]),
    "x.scatter_add(0, at[:, None], x)": ([4], [5, -1]),
    "x.scatter_reduce(0, at[:, None], x, 'amax')": ([4], [5, -1]),
    "x.index_add(0, at, x[:2])": ([4], [5, -1]),
    "x.index_copy(0, at, x[:2])": ([4], [5, -1]),
    "x.index_fill(0, at, 2.0)": ([4, -5], [5, -6]),
    "x.masked_scatter(torch.arange(20).view(5, 4) < at[1], x[0])": ([4], [5]),
    "x.take(at)": ([19, -20], [20, -21]),
    "x.take_along_dim(at)": ([19], [20, -1]),
    "x.take_along_dim(at[:, None], 0)": ([4, -1, 7], []),
    f"{F}.one_hot(at, 5)": ([4], [5, -1]),
    f"{F}.cross_entropy(x[:2], at)": ([3, -100], [4, -1]),
    f"{F}.nll_loss(x[:2], at, ignore_index=9)": ([3, 9], [4, -100]),
    f"{F}.max_unpool1d(x[:1, :2], at[None], 2)": ([3], [4, -1]),
    "torch.cond(x.sum() < 99, lambda x, at: x[at], lambda x, at: x[:2] * 2, (x, at))": ([4], [5]),
    f"{LOOPS}.map(lambda i, x: x[i], at[:, None], x)": ([4], [5]),
    f"{LOOPS}.while_loop(lambda n, y: n < 2, lambda n, y: (n + 1, x[at]), (0, x[:2] * 1))[1]": (
        [4],
        [5],
    ),
}


def checked(folder, expression):
    inputs = "[torch.randn(5, 4), torch.tensor([0, 1])],"
    result = captured(folder, with_forward(f"x, at = x; return {expression}", inputs))
    graph, signature = result.graph, result.signature
    interpreter = index_checks.interpreter_for(graph.methods["forward"], RewritingInterpreter)
    return method_export.module_for(
        graph, signature, "forward", result.tensors, interpreter=interpreter
    )


@pytest.mark.parametrize("expression", LOOKUPS)
def test_only_a_bad_index_is_flagged(tmp_path, expression):
    module, x, (good, bad) = checked(tmp_path, expression), torch.randn(5, 4), LOOKUPS[expression]
    for index in good:
        at = torch.tensor([0, index])
        result, has_bad_index = module(x, at)
        torch.testing.assert_close(
            result, eval(expression, {"nn": torch.nn, "torch": torch} | locals())
        )
        assert not has_bad_index
    assert all(module(x, torch.tensor([0, index]))[1] for index in bad)


def test_a_method_without_indices_gets_no_flag(tmp_path):
    assert len(checked(tmp_path, "x * at[0]")(torch.randn(5, 4), torch.tensor([0, 1]))) == 1
