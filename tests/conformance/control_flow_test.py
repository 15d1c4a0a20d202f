"""Loops, branches and sizes that depend on values."""

import pytest
import torch
from backend import CC_RUNNER, build, slow_to_compile
from scratch_models import with_expressions

from torch_artifacts import InputError


def built_from(folder, expressions, inputs, members="pass", dims=None, prelude=""):
    source = with_expressions(expressions, inputs, members, dims)
    return build(folder, prelude + source, dims=dims)


def assert_agrees(built, *inputs):
    with torch.no_grad():
        torch.testing.assert_close(
            built.artifact(*inputs),
            built.model.module(*inputs),
            atol=1e-4,
            rtol=1e-4,
            equal_nan=True,
        )


@slow_to_compile
def test_recurrent_layers_take_any_length(tmp_path):
    members = (
        "self.lstm = nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True, proj_size=3);"
        " self.gru, self.rnn = nn.GRU(4, 5), nn.RNN(4, 5, bias=False, nonlinearity='relu')"
    )
    prelude = """
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
        def packed(layer, x, lengths):
            y, last = layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
            return pad_packed_sequence(y, True, -1.0), last
    """.rstrip(" ")
    expressions = """
        self.lstm(x), self.gru(x[:, ::2].transpose(0, 1))
        self.rnn(x.transpose(0, 1), x.mean(1)[None, :, :1].expand(-1, -1, 5).contiguous())
        packed(self.gru, x, lengths)
    """
    inputs = {"x": "torch.randn(batch, seq, 4)", "lengths": "torch.randint(seq, (batch,)) + 1"}
    built = built_from(
        tmp_path, expressions, inputs, members, {"batch": (1, 2, 4), "seq": (1, 5, 300)}, prelude
    )
    assert not built.failures()
    with pytest.raises(InputError):
        built.artifact(torch.randn(2, 3, 4), torch.tensor([0, 2]))


def test_loops_and_branches(tmp_path):
    prelude = """
        from torch._higher_order_ops import map, scan, while_loop
        def halve(x):
            test, step = lambda n, y: y.abs().sum() > 1, lambda n, y: (n + 1, y / torch.tensor(2.0))
            return while_loop(test, step, (torch.tensor(0), x))
        def swap(x):
            step = lambda n, a, b: (n + 1, b.clone(), a.clone())
            return while_loop(lambda n, a, b: n < 3, step, (0, x, -x))[1:]
        def look_up(x, at):
            return torch.cond(at[0] < 3, lambda: x.index_select(1, at).sum(1), lambda: x.sum(1))
    """.rstrip(" ")
    expressions = """
        halve(x)
        swap(x)
        scan(lambda total, row: (total * 0.5 + row, self.layer(total)), torch.zeros(3), x)
        map(lambda row, y: row * y.sum(), x, x.abs())
        look_up(x, at), map(lambda row: nn.functional.one_hot((row != 0) + at * 0, 2), x)
        torch.cond(x.sum() > 0, lambda: x.sum(0), lambda: x.sum(1))
    """
    inputs = {"x": "torch.randn(n, 3) * 50", "at": "torch.randint(6, (1,))"}
    built = built_from(
        tmp_path, expressions, inputs, "self.layer = nn.Linear(3, 2)", {"n": (1, 4, 200)}, prelude
    )
    assert not built.failures()
    # No loop runs, and the branch that is not taken would read out of bounds.
    assert_agrees(built, torch.zeros(2, 3), torch.tensor([99]))
    assert_agrees(built, -torch.ones(1, 3), torch.tensor([0]))


@slow_to_compile
def test_sizes_that_depend_on_values(tmp_path):
    expressions = """
        self.layer(x[x[:, 0] > 0]).relu()
        x[x > 1], x.masked_select(x < 0), (x > 0.5).nonzero(), torch.where(x > 0.1)
        x[x[:, 0] > 0].sum(0), x[x[:, 1] > 0][:2], x[x[:, 1] > 0].softmax(0)
        labels.unique(return_inverse=True, return_counts=True), labels.unique_consecutive()
        x.repeat_interleave(labels, 0), labels.bincount()
        x[: labels[0].item()], x[labels[0].item() :], x[labels[0] * 0 - 1], x * (x.max().item() / 2)
        x.t()[:, labels > 1] @ x[labels > 1], x[:, 0] + x[:, :1].squeeze()
        x.index_put((labels > 1,), x[labels > 1] * 2)
    """
    inputs = {"x": "torch.randn(n, 3)", "labels": "torch.randint(4, (n,))"}
    built = built_from(
        tmp_path, expressions, inputs, "self.layer = nn.Linear(3, 20)", {"n": (1, 6, 40)}
    )
    assert not built.failures()
    assert not CC_RUNNER or not built.failures_from_cc(CC_RUNNER)
    assert_agrees(built, torch.full((5, 3), -0.0), torch.zeros(5, dtype=torch.int64))
    assert_agrees(built, torch.tensor([[2.0, 1, -1], [0, 0, 0]]), torch.tensor([2, 0]))
    shapes = [spec.shape_text() for spec in built.manifest.signature.methods["forward"].outputs]
    assert shapes[:4] == ["(<=40, 20)", "(<=120)", "(<=120)", "(<=120, 2)"]
    assert "(<=40)" in shapes


@slow_to_compile
def test_detection_operators(tmp_path):
    prelude = (
        "\n        from torchvision import ops\n        from torchvision.ops import batched_nms"
    )
    expressions = """
        ops.nms(boxes[scores > 0.3], scores[scores > 0.3], 0.2)
        batched_nms(boxes, scores, (scores * 100).long() % 2, 0.1)
        ops.roi_align(image, [boxes[scores > 0.3]], (2, 3), 0.2, 2)
        ops.roi_align(image, [boxes], 2, 0.25, aligned=True)
        self.head(ops.roi_align(image, [boxes[scores > 0.3]], 2, 0.2, 2))
        self.deform(image, *(image.repeat(1, n, 1, 1)[:, :, 1:, 1:] for n in (4, 2)))
    """
    inputs = {
        "boxes": "(torch.rand(n, 2, 2) * 30).cumsum(1).flatten(1)",
        "scores": "torch.rand(n)",
        "image": "torch.randn(1, 2, 9, 11)",
    }
    built = built_from(
        tmp_path,
        expressions,
        inputs,
        "self.deform = ops.DeformConv2d(2, 3, 2);"
        " self.head = nn.Sequential(nn.ConvTranspose2d(2, 4, 2, 2), nn.ReLU(), nn.Conv2d(4, 3, 1))",
        {"n": (1, 20, 200)},
        prelude,
    )
    assert not built.failures()
    assert_agrees(built, torch.ones(3, 4), torch.zeros(3), torch.randn(1, 2, 9, 11))
    huge = torch.tensor([[-900.0, -300, 500, 100]])
    assert_agrees(built, huge, torch.ones(1), torch.randn(1, 2, 9, 11) * 1000)
