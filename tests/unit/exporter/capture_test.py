"""Tests what capture makes of a model, and its messages for models that it cannot capture."""

import pytest
import torch
from scratch_models import captured, refusal, with_bottleneck, with_forward

from torch_exporter.capture import graph_json

BATCH = {"batch": (1, 4, 64)}
LINEAR = """
    def Model(): return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
    def get_inputs(batch): return torch.randn(batch, 4)
"""


def described(specs):
    return {spec.name: f"{spec.dtype} {spec.shape_text()}" for spec in specs}


def test_axes_follow_their_dims(tmp_path):
    source = with_forward(
        "return {'pairs': a.reshape(-1, 2, 4), 'shifted': b[1:], 'kept': b[b > 0]}",
        "{'a': torch.randn(2 * batch, 4), 'b': torch.arange(seq + 1)}",
        parameters="a, b",
        sizes="batch, seq",
    )
    method = captured(tmp_path, source, dims=BATCH | {"seq": (2, 5, 9)}).signature.methods[
        "forward"
    ]
    assert described(method.inputs) == {"a": "float32 (2*batch, 4)", "b": "int64 (seq+1)"}
    assert described(method.outputs) == {
        "pairs": "float32 (batch, 2, 4)",
        "shifted": "int64 (seq)",
        "kept": "int64 (<=10)",
    }


@pytest.mark.parametrize("sizes", [(1, 1, 2), (1, 1, 1), (3, 3, 3), (1, 1, 1024)])
@pytest.mark.parametrize("strict", [False, True])
def test_any_range_is_captured_for_inference(tmp_path, sizes, strict):
    result = captured(tmp_path, LINEAR, dims={"batch": sizes}, seed=0, strict=strict)
    weights, x = result.tensors, torch.randn(sizes[2], 4)
    state, (output,) = result.graph.methods["forward"](weights, [x])
    assert not state
    expected = (x @ weights["0.weight"].T + weights["0.bias"]) / (1 + 1e-5) ** 0.5
    torch.testing.assert_close(output, expected)


def test_graph_ignores_weights_comments_and_folder(tmp_path):
    (other := tmp_path / "other folder").mkdir()
    first = captured(tmp_path, LINEAR, dims=BATCH, seed=0)
    second = captured(other, "\n    # Größe\r\n" + LINEAR, dims=BATCH, seed=1)
    assert not torch.equal(first.tensors["0.weight"], second.tensors["0.weight"])
    assert graph_json.dumps(first.graph) == graph_json.dumps(second.graph)


def test_stored_graph_computes_the_same(tmp_path):
    result, x = captured(tmp_path, LINEAR, dims=BATCH, seed=0), torch.randn(7, 4)
    graphs = result.graph, graph_json.loads(graph_json.dumps(result.graph))
    before, after = (graph.methods["forward"](result.tensors, [x])[1][0] for graph in graphs)
    assert torch.equal(before, after)


def test_one_tensor_given_twice_is_two_inputs(tmp_path):
    source = with_forward("return x - y", "(torch.ones(2),) * 2", parameters="x, y")
    method = captured(tmp_path, source).graph.methods["forward"]
    assert method({}, [torch.full([2], 5.0), torch.ones(2)])[1][0].tolist() == [4, 4]


def test_state_is_what_any_method_writes(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.tensor(7.0))
                self.register_buffer("scale", torch.tensor(2.0))
            def add(self, x): self.total = self.total + x; return self.total
            def peek(self, x): return self.total * self.scale
            def double(self, x): return x * self.scale
            def get_methods_to_export(self): return ["add", "peek", "double"]
            def get_inputs(self): return torch.randn(())
    """
    result = captured(tmp_path, source)
    states = {name: method.state for name, method in result.signature.methods.items()}
    assert states == {"add": ("total",), "peek": ("total",), "double": ()}
    assert result.tensors["total"] == 7


def test_precision_is_the_least_precise_dtype_used(tmp_path):
    source = with_forward("return x.bfloat16().exp().float()")
    assert captured(tmp_path, source).graph.precision == "bfloat16"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return x @ x", ["model.py:3", "return x @ x"]),
        ("return undefined", ["model.py:3", "NameError"]),
        ("return x if x.sum() > 0 else -x", ["model.py:3", "torch.where"]),
        ("return x +", ["model.py:3", "SyntaxError"]),
        ("import absent_library", ["model.py:3", "`deps`"]),
        ("return x + torch.rand(4)", ["draws random numbers"]),
        ("return nn.functional.dropout(x)", ["draws random numbers"]),
        ("return x + random.random()", ["differs from eager"]),
        ("return {1, 2}", ["'output' is a set"]),
        ("return None", ["returns no tensor"]),
        ("return x.to(torch.complex64)", ["'output' is complex64"]),
    ],
)
def test_faults_in_the_model_are_explained(tmp_path, body, expected):
    message = refusal(tmp_path, with_forward(body))
    assert all(text in message for text in expected), message
    assert "torch_exporter" not in message and str(tmp_path) not in message
    assert len(message.splitlines()) < 25


def test_strict_tracing_shows_the_users_line(tmp_path):
    assert "model.py:3" in refusal(tmp_path, with_forward("return x @ x"), strict=True)


@pytest.mark.parametrize(
    ("body", "inputs", "expected"),
    [
        ("return x.reshape(16)", "torch.randn(batch, 4)", "batch in 5..20"),
        ("return sum(x)", "torch.randn(batch, 4)", "dim batch"),
        ("return x if x.shape[0] > 8 else x.long()", "torch.randn(batch, 4)", "one dtype"),
        ("return x if x.shape[0] > 8 else [x]", "torch.randn(batch, 4)", "same structure"),
        ("return x", "torch.randn(batch // 2)", "no other axis shows the size of dim 'batch'"),
        ("return x", "torch.randn(4)", "no input's shape follows dim 'batch'"),
        ("return x", "torch.randn(batch * batch)", "a * dim + b"),
        ("return x[0]", "([torch.randn(2)] * batch,)", "structure"),
    ],
)
def test_dims_that_do_not_hold_are_refused(tmp_path, body, inputs, expected):
    source = with_forward(body, inputs, sizes="batch")
    assert expected in refusal(tmp_path, source, dims={"batch": (1, 4, 20)})


def test_state_outside_buffers_is_refused(tmp_path):
    source = with_forward("self.calls = getattr(self, 'calls', 0) + 1; return x * self.calls")
    assert "register_buffer" in refusal(tmp_path, source)


@pytest.mark.parametrize(
    "source",
    [
        "\ndef Model(): return nn.Linear(4, 2)",
        "\nMADE_ON_IMPORT = nn.Linear(4, 2)\ndef Model(): return MADE_ON_IMPORT",
    ],
)
def test_random_weights_need_a_seed(tmp_path, source):
    message = refusal(tmp_path, source + "\ndef get_inputs(): return torch.randn(4)")
    assert "random values to weight, bias" in message and "`seed`" in message


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"factory": "Absent"}, "`factory` names 'Absent'"),
        ({"factory": "get_inputs"}, "`factory` must give a torch.nn.Module"),
        ({"factory_args": {"depth": 2}}, "`factory_args`"),
        ({"inputs": "absent"}, "`inputs` names 'absent'"),
        ({"methods": ["absent"]}, "`methods`: Model has no 'absent'"),
        ({"dims": BATCH}, "dim 'batch'"),
    ],
)
def test_wrong_attributes_are_named(tmp_path, attributes, expected):
    assert expected in refusal(tmp_path, with_forward("return x"), **attributes)


DELAY = """
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("older", torch.tensor([1.0]))
            self.register_buffer("newer", torch.tensor([2.0]))
        def forward(self, x):
            result, self.older, self.newer = self.older, self.newer, x
            return result
    def Model(): return nn.Sequential(Delay())
    def get_inputs(): return torch.randn(1)
"""


@pytest.mark.parametrize("strict", [False, True])
def test_assigning_to_a_buffer_changes_state(tmp_path, strict):
    result = captured(tmp_path, DELAY, strict=strict)
    state, outputs = result.graph.methods["forward"](result.tensors, [torch.tensor([3.0])])
    assert {name: value.item() for name, value in state.items()} == {"0.older": 2, "0.newer": 3}
    assert outputs[0].item() == 1


def test_state_that_grows_is_refused(tmp_path):
    growing = DELAY.replace("self.newer, x", "self.newer, torch.cat([self.newer, x])")
    assert "'newer' of Delay is given another dtype or shape" in refusal(tmp_path, growing)


IMAGE = {"h": (1, 8, 32), "w": (1, 8, 32)}


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("h * w > 500", "dim h, w in `dims`. It assumes h*w <= 500, which fails at"),
        ("h % 2 == 1", "fails at {'h': 3}"),
    ],
)
def test_branches_that_need_too_many_variants_are_refused(tmp_path, condition, expected):
    body = f"h, w = x.shape; return x * 2 if {condition} else x + 1"
    source = with_forward(body, "torch.randn(h, w)", sizes="h, w")
    assert expected in refusal(tmp_path, source, dims=IMAGE)


@pytest.mark.parametrize(
    ("condition", "ranges"),
    [
        ("h > 20", [(1, 20, 1, 32), (21, 32, 1, 32)]),
        ("w == 32", [(1, 32, 1, 31), (1, 32, 32, 32)]),
        ("h == 1 and w > 1", [(1, 1, 1, 1), (1, 1, 2, 32), (2, 32, 1, 32)]),
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_each_side_of_a_branch_on_dims_is_a_variant(tmp_path, condition, ranges, strict):
    body = f"h, w = x.shape; return x * 2 if {condition} else x + 1"
    source = with_forward(body, "torch.randn(h, w)", sizes="h, w")
    method = captured(tmp_path, source, dims=IMAGE, strict=strict).signature.methods["forward"]
    dims = (each.dims.values() for each in method.variants)
    assert sorted((h.min, h.max, w.min, w.max) for h, w in dims) == ranges
    assert method.outputs[0].shape_text() == "(h, w)"


def test_a_transformers_cache_is_told_about_use_cache(tmp_path):
    source = with_forward(
        "return x, type('Cache', (), {'__module__': 'transformers.cache_utils'})()"
    )
    assert "`use_cache=False`" in refusal(tmp_path, source)


@pytest.mark.parametrize(
    ("layers", "side"),
    [
        ("*(nn.Conv2d(2, 2, 3, 2, 1) for _ in range(5))", 4),
        ("nn.MaxPool2d(3, 2, ceil_mode=True)", 63),
    ],
)
def test_what_holds_for_every_size_is_accepted(tmp_path, layers, side):
    source = f"""
        def Model(): return nn.Sequential({layers})
        def get_inputs(h): return torch.randn(1, 2, h, h)
    """
    result = captured(tmp_path, source, dims={"h": (32, 64, 128)}, seed=0)
    _, (output,) = result.graph.methods["forward"](result.tensors, [torch.randn(1, 2, 127, 127)])
    assert output.shape == (1, 2, side, side)


def test_a_lazy_cache_is_not_state(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self): super().__init__(); self.register_buffer("cache", None)
            def forward(self, x):
                if self.cache is None: self.cache = torch.arange(2.0)
                return x + self.cache
        def get_inputs(): return torch.randn(2)
    """
    method = captured(tmp_path, source).graph.methods["forward"]
    assert not method.writes and method({}, [torch.ones(2)])[1][0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("\ndef Model(): torch.manual_seed(42); return nn.Linear(4, 2)", "weight, bias"),
        ("\nW = torch.randn(4)\nclass Model(nn.Module):\n def forward(self, x): return x * W", "W"),
    ],
)
def test_random_values_are_found_wherever_they_are_made(tmp_path, source, expected):
    message = refusal(tmp_path, source + "\ndef get_inputs(): return torch.randn(4)")
    assert f"random values to {expected}." in message


def test_as_strided_on_a_layout_that_tracing_gets_wrong_is_refused(tmp_path):
    source = """
        class Model(nn.Sequential):
            def __init__(self):
                super().__init__(nn.Conv2d(3, 1, 3), nn.ReLU(), nn.ConvTranspose2d(1, 4, 4))
            def forward(self, x): return super().forward(x){}.as_strided([5], [3]) + 0
        def get_inputs(batch):
            return torch.randn(batch, 3, 8, 8).to(memory_format=torch.channels_last)
    """
    remedy = "clone(memory_format=torch.contiguous_format)"
    assert remedy in refusal(tmp_path, source.format(""), dims=BATCH, seed=0)
    (tmp_path / "fixed").mkdir()
    assert captured(tmp_path / "fixed", source.format(f".{remedy}"), dims=BATCH, seed=0).graph


@pytest.mark.parametrize(("channels", "kernel"), [(8, 8), (1, 3)])
def test_as_strided_after_one_pixel_or_channel_in_channels_last(tmp_path, channels, kernel):
    source = with_bottleneck(channels, kernel, "channels_last")
    assert "tracing lays out differently" in refusal(tmp_path, source, seed=0)


def test_a_dim_and_a_parameter_of_different_names_are_both_named(tmp_path):
    source = with_forward("return x + 1", "torch.randn(seq)", sizes="seq")
    message = refusal(tmp_path, source, dims={"length": (1, 2, 4)})
    assert "takes (seq), but `dims` names ['length']" in message


@pytest.mark.parametrize("sign", "<>")
def test_as_strided_is_checked_in_either_branch(tmp_path, sign):
    branches = "lambda t: t.as_strided([5], [3]) + 0, lambda t: t.flatten()[:5] + 0"
    result = f"torch.cond(y.abs().sum() {sign} 0, {branches}, (y,))"
    assert "as_strided" in refusal(tmp_path, with_bottleneck(1, 3, "channels_last", result), seed=0)


def test_masked_select_that_broadcasts_its_input_is_refused(tmp_path):
    source = with_forward("return x[0].masked_select(x > 9)")
    assert "Expand the input" in refusal(tmp_path, source)
    source = with_forward("return x[0].masked_select(x > 9)", "torch.randn(n, 4)", sizes="n")
    assert "Expand the input" in refusal(tmp_path, source, dims={"n": (1, 4, 8)})
