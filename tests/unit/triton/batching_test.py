"""The build's check that requests may share a batch."""

import pytest
from scratch_models import load

from torch_exporter.capture.capture import capture
from torch_exporter.model.eager import Eager
from torch_exporter.packaging.triton import batching
from torch_exporter.references.input_generator import InputGenerator


def largest_batch(folder, result, batch=(1, 2, 20)):
    source = f"""
        class Model(nn.Module):
            def forward(self, x, ids): return {result}
        def get_inputs(batch, width): return torch.rand(batch, width), torch.full((batch,), 3)
    """
    model = load(folder, source, dims={"batch": batch, "width": (2, 4, 9)})
    signature = capture(model).signature
    return batching.largest_batch(
        signature, InputGenerator(model, signature), Eager(model, signature)
    )


def test_independent_items_share_a_batch(tmp_path):
    assert largest_batch(tmp_path, "x.softmax(1).log() * ids[:, None], x.argmax(1)") == 20


@pytest.mark.parametrize(
    "result",
    [
        "x - x.mean(0)",
        "x.cumsum(0)",
        "torch.cat([x - x.mean(0), x - 1e9], 1)",
        "x.flip(0).cumsum(0).flip(0)",
        "x + torch.arange(x.shape[0])[:, None]",
        "x / x.shape[0]",
        "x / x.max().clamp(min=100)",
        "x + 0 * x.sum()",
        "torch.where((x < 0).any(), -x, x)",
        "ids - ids.min()",
        "x / x.max() if x.shape[1] > 6 else x + 0",
        "x * 2 if x.shape[0] > 16 else x + 0",
    ],
)
def test_items_that_affect_each_other_do_not(tmp_path, result):
    with pytest.raises(batching.NotBatchable, match="depends on the rest of its batch"):
        largest_batch(tmp_path, result)


@pytest.mark.parametrize(
    ("result", "batch", "message"),
    [
        ("x.T + 1", (1, 2, 20), "does not start with a batch dim"),
        ("x + 1, x.sum()", (1, 2, 20), "does not start with a batch dim"),
        ("x @ x.T", (1, 2, 20), "another axis"),
        ("x + 1", (2, 2, 20), "does not range from 1"),
    ],
)
def test_every_tensor_must_start_with_the_batch(tmp_path, result, batch, message):
    with pytest.raises(batching.NotBatchable, match=message):
        largest_batch(tmp_path, result, batch)
