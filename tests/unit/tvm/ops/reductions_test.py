"""Reductions, scans and normalization layers agree with eager PyTorch, at every size."""

import pytest
import torch
from scratch_models import with_forward
from scratch_modules import (
    IMAGE_DIMS,
    IMAGES,
    MATRICES,
    MATRIX_DIMS,
    build,
    cpu_only,
    disagreements,
    layer_disagreements,
)


def test_reductions(tmp_path):
    expressions = """
        x.sum(), x.sum(0), x.mean(1, True), x.amax(0), x.argmax(1), x.argmin(), x.min(0)[1]
        n.sum(1), n.argmax(0), (n > 7).any(1), (n > -8).all(), x.var(1, correction=0), x.norm(dim=0)
        x.logsumexp(1), x.softmax(0), x.T.softmax(0), x.log_softmax(1), x.cumsum(1), n.cumprod(0)
        x.sort(1)[1], n.sort(dim=1, descending=True, stable=True)[1], x.topk(1)[0], x[:0].mean()
    """
    assert not disagreements(tmp_path, expressions, MATRICES, dims=MATRIX_DIMS)


def test_long_rows_of_every_dtype(tmp_path):
    expressions = """
        x.sum(), x.softmax(1), x.T.amax(0), x.argmax(1), (x > 3).any(1), x.double().var(1)
        (x * 9).to(torch.int8).amin(1), x.half().logsumexp(1), x.T.contiguous().mean(0)
    """
    inputs, dims = {"x": "torch.randn(3, length)"}, {"length": (1, 700, 5000)}
    assert not disagreements(tmp_path, expressions, inputs, dims=dims)


@cpu_only
def test_a_long_sum_stays_accurate(tmp_path):
    module = build(tmp_path, with_forward("return x.sum()", "torch.randn(2**22)")).artifact
    assert module(torch.full([2**22], 0.1)).item() == pytest.approx(0.1 * 2**22, rel=1e-6)


def test_normalization(tmp_path):
    definitions = """
        nn.GroupNorm(2, 6)
        nn.InstanceNorm2d(6, affine=True)
        nn.LayerNorm(11)
        nn.RMSNorm(11)
    """
    assert not layer_disagreements(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS)


def test_layer_norm_far_from_zero(tmp_path):
    inputs = {"x": "torch.randn(3, 500) + 100"}
    assert not layer_disagreements(tmp_path, "nn.LayerNorm(500)", inputs)
