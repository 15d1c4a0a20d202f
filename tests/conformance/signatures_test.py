"""Calls that differ in more than the lengths of their axes."""

import numpy
import pytest
import torch
from backend import CC_RUNNER, build
from scratch_models import with_forward

from torch_artifacts import InputError


def assert_passes_its_tests(built):
    assert not built.failures()
    assert not CC_RUNNER or not built.failures_from_cc(CC_RUNNER)


def test_a_branch_on_a_size_and_a_dim_from_zero(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(3, 2)
                self.register_buffer("total", torch.zeros(2))
            def forward(self, x):
                y = self.layer(x) if x.shape[0] > 1 else -self.layer(x)
                self.total += y.sum(0)
                return y.squeeze(), x[:2] + 1, x.t() @ x, self.total.clone(), x.shape[0]
        def get_inputs(n): return torch.randn(n, 3)
    """
    built = build(tmp_path, source, dims={"n": (0, 4, 9)})
    assert_passes_its_tests(built)
    assert {len(call.inputs["x"]) for x in built.cases().cases for call in x.calls} == {0, 1, 4, 9}
    artifact, eager = built.artifact.new_instance(), built.model.with_submodules({})
    assert list(artifact.manifest.signature.methods) == ["forward"]
    for x in (torch.randn(n, 3) for n in (1, 0, 2, 9, 1)):
        torch.testing.assert_close(artifact(x), eager(x))


def test_numbers_optional_tensors_and_changed_inputs(tmp_path):
    source = """
        class Model(nn.Module):
            def forward(self, x, seen, temperature, k, mask=None):
                seen += 1
                x = x if mask is None else x.masked_fill(mask, -9)
                return (x / temperature).softmax(-1) * (x > 1 - temperature), x + k
        def get_inputs(n):
            mask = torch.rand(n, 4) < 0.5
            return torch.randn(n, 4), torch.zeros(n), random.uniform(0.5, 2), 1, mask
        def cases():
            yield "without a mask", [("forward", (torch.randn(3, 4), torch.ones(3), 0.7, -2))]
    """
    built = build(tmp_path, source, dims={"n": (2, 3, 9)}, cases="cases")
    assert_passes_its_tests(built)
    x, seen, eager = torch.randn(5, 4), torch.zeros(5), built.model.module
    for rest in [(0.1, 5), (3, -1, None), (0.5, 0, x > 0)]:
        torch.testing.assert_close(built.artifact(x, seen, *rest), eager(x, seen.clone(), *rest))
    built.artifact(x.numpy(), seen.numpy(), numpy.float32(1), 2)
    assert seen.tolist() == [4] * 5
    with pytest.raises(InputError, match="'k' must be a number that fits int64"):
        built.artifact(x, seen, 1.0, 0.5)
    with pytest.raises(InputError, match="'seen' is read-only"):
        built.artifact(x.numpy(), numpy.broadcast_to(numpy.float32(0), 5), 1.0, 1)


def test_axes_that_are_computed_from_dims(tmp_path):
    pooled = (
        "nn.functional.adaptive_avg_pool1d(b, 3), nn.functional.max_pool1d(a, 2, ceil_mode=True)"
    )
    body = f"return torch.cat([a, b], 1) * both, a[:, 1::2] + half.add_(1), {pooled}"
    inputs = "torch.randn(2, n), torch.randn(2, m), torch.randn(n + m), torch.randn(n // 2)"
    source = with_forward(body, inputs, "a, b, both, half", "n, m")
    built = build(tmp_path, source, dims={"n": (2, 6, 20), "m": (1, 4, 9)})
    assert_passes_its_tests(built)
    inputs = built.model.main.get_inputs(7, 5)
    copies = [each.clone() for each in inputs]
    torch.testing.assert_close(
        [built.artifact(*inputs), inputs[3]], [built.model.module(*copies), copies[3]]
    )
    with pytest.raises(InputError, match=r"'both' must have shape \(m\+n\), got \(11\)"):
        built.artifact(*inputs[:2], torch.zeros(11), inputs[3])
