"""Attention over a KV cache that is state, as people write it by hand."""

import pytest
import torch
from scratch_modules import build, build_to_run

DECODER = """
    from torch.nn import functional as F
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            for name, width in ("keys", {depth}), ("values", {channels}):
                self.register_buffer(name, torch.randn(2, 2, 130, 2, width).to({dtype}))
        def forward(self, q, k, v, start):
            at, keys = start + torch.arange(q.shape[2]), torch.arange(130)
            self.keys[1][:, at] = k.to(self.keys.dtype)
            self.values[1][:, at] = v.to(self.keys.dtype)
            k, v = (each[1].transpose(1, 2){cast} for each in (self.keys, self.values))
            seen = keys <= at[:, None]
            return {attention}
    def get_inputs(n):
        k, v = torch.randn(2, n, 2, {depth}), torch.randn(2, n, 2, {channels})
        return torch.randn(2, 6, n, {depth}), k, v, torch.randint(130 - n + 1, ())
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
    "in slots": (
        f"{ATTEND}(q[:, :2], k[(start + torch.arange(2)) % 2], v[at[:1].expand(2) % 2], seen)"
    ),
    "as softmax": (
        "(q @ k.repeat_interleave(3, 1).mT / 4).masked_fill(~seen, -torch.inf).softmax(-1)"
        " @ v.repeat_interleave(3, 1)"
    ),
    "as softmax, where some queries see nothing": (
        "[torch.where(seen & (at[:, None] % 2 == 0), q[0, :2] @ k[0].mT * 0.2 + keys / 99, fill)"
        ".softmax(2) @ v[0] for fill in (-1e9, -torch.inf)]"
    ),
    "as softmax, with a mask of one axis": (
        "(q[0, 0] @ k[0, 0].T / 4).masked_fill(keys > start, -torch.inf).softmax(-1) @ v[0, 0]"
    ),
    "as einsum": (
        "torch.einsum('bhqk,bhkd->bhqd', (torch.einsum('bhqd,bhkd->bhqk', q[:, :2], k) / 4"
        " + torch.where(seen, 0, -torch.inf)).softmax(-1), v)"
    ),
}


def source_of(attention, dtype="torch.float32", widths=(32, 16)):
    sizes = dict(zip(["depth", "channels"], widths, strict=True))
    cast = ".float()" * (dtype != "torch.float32")
    return DECODER.format(attention=attention, dtype=dtype, cast=cast, **sizes)


def decoder(folder, attention, rows=(1, 7, 60), cpu="x86-64-v3", **fields):
    return build_to_run(folder, source_of(attention, **fields), cpu=cpu, dims={"n": rows})


def check(built):
    assert not built.failures()
    assert "def kernel_pack" not in (built.folder / "debug/module.py").read_text()


PHASES = [(1, 1, 1), (1, 7, 60)]
each_phase = pytest.mark.parametrize("rows", PHASES, ids=["decode", "prefill"])


@pytest.mark.parametrize(
    ("form", "rows"),
    [
        # CI takes each form in one of the phases.
        pytest.param(form, rows, marks=[pytest.mark.slow] * ((number + phase) % 2))
        for number, form in enumerate(FORMS)
        for phase, rows in enumerate(PHASES)
    ],
)
def test_it_agrees_with_eager_and_never_packs_the_cache(tmp_path, form, rows):
    check(decoder(tmp_path, FORMS[form], rows))


@each_phase
@pytest.mark.parametrize("cpu", ["x86-64-v2", "x86-64-v4"])
def test_other_vector_widths(tmp_path, cpu, rows):
    check(decoder(tmp_path, FORMS["grouped"], rows, cpu))


@each_phase
def test_heads_that_do_not_fill_their_vectors(tmp_path, rows):
    check(decoder(tmp_path, FORMS["grouped"], rows, widths=(20, 13)))


@each_phase
def test_a_cache_in_float16(tmp_path, rows):
    check(decoder(tmp_path, FORMS["in slots"], rows, dtype="torch.float16"))


def test_a_mask_that_is_scaled_or_mild_is_left_to_softmax(tmp_path):
    scores = "q[:, :2] @ k.mT / 4"
    forms = f"({scores} + keys / 99) * 0.5", f"({scores}).masked_fill(~seen, -2)"
    assert not decoder(tmp_path, ", ".join(f"({x}).softmax(-1) @ v" for x in forms)).failures()


def test_the_rest_of_the_cache_is_not_read(tmp_path):
    built = decoder(tmp_path, FORMS["repeated, in a sliding window"], (1, 1, 1))
    q, k, v, _ = built.model.inputs("forward", {"n": 1}, 0).args
    before = built.artifact(q, k, v, torch.tensor(50))
    for outside in 41, 51:
        built.artifact(q, k * torch.nan, v * torch.nan, torch.tensor(outside))
    assert torch.equal(built.artifact(q, k, v, torch.tensor(50)), before)
    assert built.artifact(q, k, v, torch.tensor(52)).isnan().all()


def test_an_empty_cache_takes_no_room_in_the_file(tmp_path):
    source = source_of(FORMS["grouped"]).replace("randn(2, 2, 130", "zeros(20, 2, 130")
    built = build(tmp_path, source, dims={"n": (1, 2, 4)})
    assert not built.failures() and not built.failures_from_cc("tvm")
    assert (tmp_path / "model.weights.safetensors").stat().st_size < 1000
