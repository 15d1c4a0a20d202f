"""Operators agree with eager PyTorch in float types other than float32."""

import pytest
import safetensors.torch
import torch
from scratch_modules import (
    IMAGE_DIMS,
    IMAGES,
    cpu_only,
    disagreements,
    layer_disagreements,
)


# The first has no instruction that converts float16.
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


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_weights(tmp_path, precision):
    definitions = "nn.Conv2d(6, 20, 3, padding=1) \n nn.Linear(11, 9)"
    request = {"settings": {"precision": precision}}
    assert not layer_disagreements(tmp_path, definitions, IMAGES, dims=IMAGE_DIMS, request=request)
    weights = safetensors.torch.load_file(tmp_path / "model.weights.safetensors")
    stored = {"float16": torch.float16, "bfloat16": torch.int16}[precision]  # bfloat16 as bits.
    assert stored in {each.dtype for each in weights.values()}
