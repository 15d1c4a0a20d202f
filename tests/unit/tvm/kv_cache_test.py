"""Attention over a KV cache that is state, as people write it by hand."""

import pytest
import torch
from scratch_modules import build, build_to_run

DECODER = """
    from torch.nn import functional as F
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            for name, width in ("keys", 20), ("values", 13):
                self.register_buffer(name, torch.randn(2, 2, 130, 2, width).to({dtype}))
        def forward(self, q, k, v, start):
            at, keys = start + torch.arange(q.shape[2]), torch.arange(130)
            self.keys[1][:, at] = k.to(self.keys.dtype)
            self.values[1][:, at] = v.to(self.keys.dtype)
            k, v = (each[1].transpose(1, 2){cast} for each in (self.keys, self.values))
            seen = keys <= at[:, None]
            return {attention}
    def get_inputs(n):
        k, v = torch.randn(2, n, 2, 20), torch.randn(2, n, 2, 13)
        return torch.randn(2, 6, n, 20), k, v, torch.randint(130 - n + 1, ())
"""
ATTEND = "F.scaled_dot_product_attention"
FORMS = {
    "grouped": f"{ATTEND}(q, k, v, seen, enable_gqa=True)",
    "repeated, in a sliding window": (
        f"{ATTEND}(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1),"
        " seen & (keys > at[:, None] - 9))"
    ),
    "with a bias for each head": (
        f"{ATTEND}(q[:, :2], k, v, torch.where(seen, q[:, 2:4, :, :1] * keys / 99,"
        " torch.finfo().min))"
    ),
    "some queries see nothing": f"{ATTEND}(q[:, :2], k, v, seen & (at[:, None] % 2 == 0))",
    "unmasked, and causal": f"{ATTEND}(q[:, :2], k, v) + {ATTEND}(q[:, :2], k, v, is_causal=True)",
}


def decoder(folder, attention, rows=(1, 7, 60), dtype="torch.float32", cast="", cpu="x86-64-v3"):
    source = DECODER.format(attention=attention, dtype=dtype, cast=cast)
    return build_to_run(folder, source, cpu=cpu, dims={"n": rows})


@pytest.mark.parametrize("rows", [(1, 1, 1), (1, 7, 60)], ids=["decode", "prefill"])
@pytest.mark.parametrize("form", FORMS)
def test_it_agrees_with_eager_and_never_packs_the_cache(tmp_path, form, rows):
    built = decoder(tmp_path, FORMS[form], rows)
    assert not built.failures()
    assert "def pack" not in (tmp_path / "debug/module.py").read_text()


@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v4"])
def test_other_vector_widths(tmp_path, cpu):
    assert not decoder(tmp_path, FORMS["grouped"], cpu=cpu).failures()


def test_a_cache_in_float16(tmp_path):
    built = decoder(tmp_path, FORMS["grouped"], dtype="torch.float16", cast=".float()")
    assert not built.failures()


def test_the_rest_of_the_cache_is_not_read(tmp_path):
    built = decoder(tmp_path, FORMS["repeated, in a sliding window"], (1, 1, 1))
    q, k, v, _ = built.model.inputs("forward", {"n": 1}, 0).args
    before = built.artifact(q, k, v, torch.tensor(50))
    for outside in 41, 51:
        built.artifact(q, k * torch.nan, v * torch.nan, torch.tensor(outside))
    assert torch.equal(built.artifact(q, k, v, torch.tensor(50)), before)
    assert built.artifact(q, k, v, torch.tensor(52)).isnan().all()


def test_an_empty_cache_takes_no_room_in_the_file(tmp_path):
    source = DECODER.format(attention=FORMS["grouped"], dtype="torch.float32", cast="")
    source = source.replace("randn(2, 2, 130", "zeros(20, 2, 130")
    built = build(tmp_path, source, dims={"n": (1, 2, 4)})
    assert not built.failures() and not built.failures_from_cc("tvm")
    assert (tmp_path / "model.weights.safetensors").stat().st_size < 1000
