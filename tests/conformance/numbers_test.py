"""Numbers that a compiler or a kernel gets wrong unless the exporter corrects it."""

import itertools

import pytest
import torch
from backend import build
from scratch_models import with_expressions

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances, mismatch

MODES = {
    "line": ["nearest", "nearest-exact", "linear"],
    "image": ["nearest", "nearest-exact", "bilinear", "bicubic"],
    "volume": ["nearest", "nearest-exact", "trilinear"],
}


def failures(folder, expressions, inputs, *, members="pass", dims=None):
    return build(folder, with_expressions(expressions, inputs, members, dims), dims=dims).failures()


def test_resizing_in_every_mode_and_rank(tmp_path):
    """A scale of 1.2 leaves 4 pixels as 4, and one of 2.2 makes them 8."""
    lines = [
        f"F.interpolate({name}, scale_factor={(1.2, 2.2, 0.7)[:rank]}, mode={mode!r})"
        for rank, name in enumerate(MODES, 1)
        for mode in MODES[name]
    ]
    lines += [
        "F.interpolate(image, (3, 9), mode='bilinear', align_corners=True)",
        "F.interpolate(image, scale_factor=1.2, mode='bilinear', recompute_scale_factor=True)",
        "F.interpolate(image, scale_factor=(1.2, 1.2), mode='bilinear')",
        "F.interpolate(image, (7, 4), mode='nearest')",
        # Eager takes another kernel for an image that is large, unless it is channels_last.
        "F.interpolate(image, scale_factor=(1.2, 32.0))",
        "F.interpolate(packed, scale_factor=(1.2, 32.0))",
        "F.interpolate(photo, (7, 3), mode='bilinear')",
        "F.interpolate(photo, (7, 3), mode='bicubic')",
    ]
    inputs = {name: f"torch.randn(1, 2{', 4' * rank})" for rank, name in enumerate(MODES, 1)}
    inputs["packed"] = "torch.randn(1, 4, 4, 4).to(memory_format=torch.channels_last)"
    inputs["photo"] = "torch.randint(256, (1, 3, 4, 5), dtype=torch.uint8)"
    assert not failures(tmp_path, "\n".join(lines), inputs)


def test_resizing_a_side_that_only_some_sizes_leave_unchanged(tmp_path):
    expressions = """
        F.interpolate(x, scale_factor=(1.2, 2.0))
        F.interpolate(x, scale_factor=(1.2, 2.0), mode="bilinear")
    """
    inputs, dims = {"x": "torch.randn(1, 2, n, 3)"}, {"n": (2, 4, 9)}
    assert not failures(tmp_path, expressions, inputs, dims=dims)


def test_variances_of_data_whose_mean_is_large_beside_its_spread(tmp_path):
    expressions = """
        F.layer_norm(x, [64], self.scale, self.scale)
        F.layer_norm(x, [48, 64])
        F.group_norm(x, 2, self.scale[:4], self.scale[:4])
        F.instance_norm(x)
        F.batch_norm(x, None, None, training=True)
        F.rms_norm(x, [64])
        torch.var_mean(x, (1, 2, 3))
        x.std(-1)
    """
    members, dims = "self.scale = nn.Parameter(torch.rand(64))", {"n": (1, 2, 3)}
    source = with_expressions(expressions, {"x": "torch.randn(n, 4, 48, 64)"}, members, dims)
    built, x = build(tmp_path, source, dims=dims), torch.randn(2, 4, 48, 64) + 1000
    # float32 holds such values to 6e-5, and a sum of many loses a little more.
    exact = built.model.module.double()(x.double())
    torch.testing.assert_close(built.artifact(x), exact, rtol=2e-3, atol=2e-3, check_dtype=False)


def test_long_sums_keep_their_digits(tmp_path):
    expressions = "x.mean(), x.sum((1, 2)), x.std(), x.var((1, 2), keepdim=True)"
    built = build(tmp_path, with_expressions(expressions, {"x": "torch.randn(2, 300, 500)"}))
    x = torch.randn(2, 300, 500) + 1003
    exact = built.model.module(x.double())
    torch.testing.assert_close(built.artifact(x), exact, rtol=1e-4, atol=0, check_dtype=False)


def test_half_precision_compares_rounded_values(tmp_path):
    inputs = {"x": "torch.tensor([0.1, 0.3, 2049]).half()"}
    built = build(tmp_path, with_expressions("x == 0.1, x >= 0.1, x == 2049", inputs))
    arguments = built.model.main.get_inputs()
    torch.testing.assert_close(built.artifact(*arguments), built.model.module(*arguments))


def test_nan_and_infinities_reach_just_the_outputs_that_they_reach_in_eager(tmp_path):
    expressions = """
        F.max_pool2d(x, 3, 2, 1)
        F.max_pool2d(x, (2, 3), dilation=2, ceil_mode=True)
        F.max_pool1d(x[0], 2)
        x.max(3, keepdim=True).values, x.max(1, keepdim=True)[0], x.max(2)[0], x.amax(3)
        x.half().nan_to_num()
        F.avg_pool2d(x, 2)
        F.interpolate(x, scale_factor=2, mode="bilinear")
        self.conv(x)
        self.conv(x).relu()
        self.depthwise(x).clamp(0, 6)
        F.conv2d(x, self.five_taps, groups=36)
        self.linear(x).relu()
        self.narrow(x.half()).relu()
        x.sqrt(), x.rsqrt(), x.sign(), x.log(), x.mean((2, 3), keepdim=True)
    """
    members = (
        "self.conv, self.depthwise = nn.Conv2d(36, 36, 3, 1, 1), nn.Conv2d(36, 36, 3, groups=36);"
        " self.linear, self.narrow = nn.Linear(14, 9), nn.Linear(14, 9).half();"
        " self.five_taps = nn.Parameter(torch.randn(36, 1, 1, 5))"
    )
    built = build(
        tmp_path, with_expressions(expressions, {"x": "torch.rand(1, 36, 13, 14)"}, members)
    )
    x = torch.rand(1, 36, 13, 14)
    x[0, 0, 0, 0], x[0, 1, 5, 5], x[0, 2, 6, 6], x[0, 35, 12, 13] = (
        0,
        torch.inf,
        -torch.inf,
        torch.inf,
    )
    x[0, 3, 1, 10] = x[0, 4, 11, 2] = torch.nan
    got, want = built.artifact(x), built.model.module(x)
    for name in want:
        tolerance = 1e-2 if "half" in name else 1e-4
        torch.testing.assert_close(
            got[name], want[name], rtol=tolerance, atol=tolerance, equal_nan=True, msg=name
        )


def test_attention_gives_zeros_for_a_query_that_sees_no_key(tmp_path):
    expressions = """
        F.scaled_dot_product_attention(q, k, v)
        F.scaled_dot_product_attention(q, k, v, mask)
    """
    inputs = dict.fromkeys("qkv", "torch.randn(1, 2, 4, 8)") | {"mask": "torch.randn(4, 4)"}
    built = build(tmp_path, with_expressions(expressions, inputs))
    q, k, v, mask = (
        torch.randn(1, 2, 4, 8),
        torch.rand(1, 2, 4, 8) + 1,
        torch.randn(1, 2, 4, 8),
        torch.zeros(4, 4),
    )
    q[:, :, 0, 0], mask[1], mask[2] = -torch.inf, -torch.inf, torch.finfo(torch.float32).min
    plain, masked = built.artifact(q, k, v, mask).values()
    assert not plain[:, :, 0].any() and not masked[:, :, :2].any()
    torch.testing.assert_close(masked[:, :, 2], v.mean(2))
    torch.testing.assert_close([plain, masked], [*built.model.module(q, k, v, mask).values()])


def test_near_misses_of_fused_patterns(tmp_path):
    expressions = [f"(q @ k.mT / {4 + axis}).softmax({axis}) @ v" for axis in range(4)]
    expressions += [
        f"(q.permute{order} @ k.permute{order}.mT * 0.3).softmax(-1) @ v.permute{order}"
        for order in itertools.permutations(range(4))
        if order[-1] == 3 and order[0] < 2
    ]
    expressions += [
        "torch.add(q @ k.mT / 9, v[0, 0], alpha=2).softmax(-1) @ v",
        "(q @ k.mT / 10 + v[0, 0].log().clamp(max=-inf)).softmax(-1) @ v",
        "(q @ k.mT / v[0, 0, 0, 0].exp() + v).softmax(-1) @ v",
        "torch.add(q[0, 0], k[0, 0] @ v[0, 0], alpha=2)",
        "torch.addmm(q[0, 0, :1] * nan, k[0, 0, :1], v[0, 0], beta=0)",
        "(byte * 0.1).softmax(-1)",
        "[x * 2 for x in torch.cat([byte, q[0, 0]], 1).split([4, 4], 1)]",
        "torch.full((4, 4), 0.1, dtype=float).scatter(1, byte[:, :1].long() % 4, 0.7) == 0.1",
    ]
    inputs = dict.fromkeys("qkv", "torch.randn(4, 4, 4, 4)")
    inputs["byte"] = "torch.randint(256, (4, 4), dtype=torch.uint8)"
    built = build(tmp_path, with_expressions("\n".join(expressions), inputs))
    arguments = built.model.main.get_inputs()
    got, want = (
        torch.utils._pytree.tree_leaves_with_path(f(*arguments))
        for f in (built.artifact, built.model.module)
    )
    for (name, actual), (_, expected) in zip(got, want, strict=True):
        assert not mismatch(actual, Expected.of("", expected), Tolerances("float32")), name


def test_integers_are_exact(tmp_path):
    expressions = """
        x.sum(), x.sum(0, keepdim=True), x.floor(), x**2, x % -7, x % (x // 2**39 * 2 + 1)
        3 ** (x % 39), x.roll(100, 0), x + x.shape[0] % -8
        (x % 1000).float().to(torch.int8), (x % 1000).float().to(torch.uint8)
    """
    inputs = {"x": "torch.randint(-(2**41), 2**41, (n, 19))"}
    assert not failures(tmp_path, expressions, inputs, dims={"n": (2, 3, 9)})


def test_cropping_and_rounding(tmp_path):
    expressions = """
        F.pad(x, (2, -3, -1, 2), value=0.5), F.pad(x, (-1, -1)), F.pad(x, (-1, 2), "replicate")
        F.pad(x, (2, -1), "reflect"), x.round(decimals=1), (x * 20).round(decimals=-1)
    """
    built = build(tmp_path, with_expressions(expressions, {"x": "torch.randn(2, 4, 5)"}))
    x = torch.arange(-20.0, 20).view(2, 4, 5) / 4
    torch.testing.assert_close(built.artifact(x), built.model.module(x))


@pytest.mark.parametrize("strict", [False, True])
def test_constants_within_branches(tmp_path, strict):
    source = """
        def inner(t):
            doubled, raised = lambda u: u * torch.tensor(2.0), lambda u: u + torch.tensor(5.0)
            return torch.cond(t[0, 0] > 5, doubled, raised, (t,))
        class Model(nn.Module):
            def forward(self, x):
                y = torch.cond(x.sum() > 0, lambda t: t * torch.tensor([1.0, 2, 3]), inner, (x,))
                return y + torch.cond(y.sum() > 0, lambda t: t * 0, lambda t: t - t, (x,))
        def get_inputs(): return torch.randn(2, 3)
    """
    artifact, ones = build(tmp_path, source, strict=strict).artifact, torch.ones(2, 3)
    assert artifact(ones)[0].tolist() == [1, 2, 3] and artifact(-ones)[0].tolist() == [4, 4, 4]
    assert artifact(torch.tensor([[6.0, -9, -9]] * 2))[0].tolist() == [12, -18, -18]
