"""Writes to a part of the state, in each way that models make them."""

import pytest
import torch
from backend import CC_RUNNER, NAME, build
from process_memory import peak_growth

IN_PLACE = ("aoti", "executorch", "package", "tvm")

# Each line has a buffer `c` of shape (3, 4, 6, 8) to itself. `at` holds two different numbers below
# 3, `x` is (2, 8), and `BUFFER` stands for the attribute that holds `c`.
WRITES = """
    c[at] = x[0]
    c[:, :, at] = x
    c[1, :, at] = x
    c[1][:2, at] = x
    c[at, :, at] = x[:, None]
    c[:, at, at - 3] = x
    c[2, 1:3, ::2, at] = x[0, :2]
    c[0, 1, 2:4] = x
    c[1:, 0, 0] += x
    c[0, 0, at] += x
    c[2].index_copy_(1, at, x.expand(4, 2, 8))
    c[1, 1].index_add_(0, at * 0, x)
    c.index_fill_(2, at, 5)
    c[0, 3].scatter_(0, at[:, None].expand(2, 8), x)
    c.view(-1, 8)[at * 7] = x
    c.transpose(0, 2)[at, 0, 1] = x
    c[0, 0].t()[at] = x[:, :6]
    c[:, :, :n, 0] = x[0, :n]
    c[0, 0, n:] = x[0]
    c[at, 0, 0] = x; c[0, at, 0] = x + 1; c[0, 0, 0] = c[0, 1, 0]
    old = c[0, 0, at]; c[0, 0, at] = x; seen = old * c[0, 0, :2]
    old = c[1, 1].clone(); c[1, 1, at] = x; seen = old[:2] - c[1, 1, :2]
    old = c.clone(); c[0, 0, at] = x; seen = old[0, 0, at]
    old = c[0, 0].clone().unbind(); c[0, 0, at] = x; seen = old[0] + old[1] + old[2]
    c[0, 0, 1:] = c[0, 0, :-1].clone()
    seen = c.index_put((at,), x[0])[0, 0]
    c[0, 0, at] = x; seen = c.view(-1, 8).clone(); c[1, 1, at] = x
    c[0, :, :2] = x
    c.detach()[:, :, at] = x
    c.index_fill_(1, at, x[0, 0])
    c = BUFFER = c.index_put((at - 3,), x[:, None, None])
"""


def source(lines, initial="torch.randn(3, 4, 6, 8)", result="c.sum(3)"):
    body = "".join(
        f"""
                c, seen = self.c{number}, x
                {line.replace("BUFFER", f"self.c{number}")}
                results[{line!r}] = {result}, seen.contiguous()"""
        for number, line in enumerate(lines)
    )
    return f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                for number in range({len(lines)}):
                    self.register_buffer(f"c{{number}}", {initial})
            def forward(self, at, x, sized):
                results, n = {{}}, sized.shape[0]{body}
                return results
        def get_inputs(n): return torch.randperm(3)[:2], torch.randn(2, 8), torch.zeros(n)
    """


@pytest.fixture(scope="module")
def writes(tmp_path_factory):
    lines = [line.strip() for line in WRITES.strip().splitlines()]
    return build(tmp_path_factory.mktemp("writes"), source(lines), dims={"n": (2, 3, 4)})


def test_each_write_gives_what_eager_does(writes):
    artifact, eager = writes.artifact.new_instance(), writes.model.with_submodules({})
    calls = [writes.model.main.get_inputs(n) for n in (2, 4, 3, 3)]
    # All calls come first, to show that none changes an earlier one's results.
    for result, inputs in zip([artifact(*each) for each in calls], calls, strict=True):
        torch.testing.assert_close(result, eager(*inputs))


@pytest.mark.skipif(not CC_RUNNER, reason="it has no C++ runtime")
def test_each_write_gives_what_eager_does_in_cc(writes):
    assert not writes.failures_from_cc(CC_RUNNER)


def test_a_copy_into_a_whole_buffer_broadcasts_and_casts(tmp_path):
    lines = [
        "c.copy_(x[0]); seen = c[1, 1, :2] + 1",
        "c.copy_((c * 9 + 3).long()); seen = c[0, 0] * 2",
    ]
    assert not build(tmp_path, source(lines), dims={"n": (2, 2, 2)}).failures()


CACHE_WRITES = [
    "c.index_copy_(2, at, x.expand(2, 2, 2, 8))",
    "c[1, :, at] = x; c[0, :, at] = x",
    "c[1, 1].index_add_(0, at * 0, x)",
    "rows = c.view(-1, 8); old = rows[at]; rows[at] += x; seen = old * rows[at]",
    "c = BUFFER = c.index_copy(2, at, x.expand(2, 2, 2, 8))",
]


@pytest.mark.skipif(NAME not in IN_PLACE, reason="it returns new state")
def test_a_call_takes_memory_for_what_it_writes_and_not_for_the_state(tmp_path):
    model = source(CACHE_WRITES, "torch.zeros(2, 2, 2**18, 8)", result="c.view(-1, 8)[at]")
    built, buffer_bytes = build(tmp_path, model, dims={"n": (2, 2, 2)}), 2**25
    artifact, inputs = built.artifact, built.model.main.get_inputs(2)
    with peak_growth() as growth:
        results = [artifact(*inputs) for _ in range(3)]
    # A write may bring in a huge page of 2 MiB, on each of the buffer's four planes.
    assert growth.bytes < buffer_bytes * 0.9
    eager = built.model.with_submodules({})
    torch.testing.assert_close(results, [eager(*inputs) for _ in range(3)])
