"""Tests that TensorRT for RTX builds real engines without a GPU, which match the signature."""

from pathlib import Path

import pytest
from scratch_engines import SPLIT, build, engines_of, failures_on_cpu
from scratch_models import with_forward, with_large_weight

from torch_artifacts import InputError
from torch_artifacts.manifest import Manifest
from torch_exporter.backends.tensorrt import torch_trt
from torch_exporter.backends.tensorrt.settings import RTX_ARCHS
from torch_exporter.errors import ExportError

LINEAR = """
    def Model(): return nn.Sequential(nn.Linear(8, 8), nn.ReLU())
    def get_inputs(): return torch.randn(2, 8)
"""
HALF = {"precision": "float16"}


def test_an_engine_builds_for_each_architecture(tmp_path):
    built = [build(tmp_path / str(x), LINEAR, archs=[x], settings=HALF) for x in RTX_ARCHS]
    plans = {each.path.read_bytes() for each in built}
    assert len(plans) == len(RTX_ARCHS) and all(plan.startswith(b"vtrt") for plan in plans)
    assert [each.manifest.target.cuda_archs for each in built] == [[arch] for arch in RTX_ARCHS]


@pytest.mark.parametrize(
    ("precision", "has_turing"), [(None, False), ("float16", True), ("bfloat16", False)]
)
def test_by_default_it_builds_for_every_gpu_that_can_run_it(tmp_path, precision, has_turing):
    built = build(tmp_path, LINEAR, archs=[], settings={"precision": precision})
    assert built.manifest.target.cuda_archs == [75] * has_turing + [80, 86, 89, 120, 121]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x @ x.mT", "the float32 matmul in aten.matmul"),
        ("nn.functional.scaled_dot_product_attention(x, x, x)", "the float32 matmul in"),
        ("torch.conv3d(x[None].half(), torch.ones(1, 2, 1, 1, 1).half())", "3-d convolution"),
        ("x.bfloat16() * 2", "cannot compute in bfloat16"),
    ],
)
def test_what_turing_lacks_is_refused(tmp_path, body, message):
    with pytest.raises(ExportError, match=message):
        build(tmp_path, with_forward(f"return {body}", "torch.randn(2, 2, 8, 8)"), archs=[75, 86])


def test_tf32_is_only_on_request(tmp_path, monkeypatch):
    convert, flags = torch_trt.convert, []

    def recording_convert(*arguments):
        converted = convert(*arguments)
        flags.append(converted[2].get_flag(torch_trt.trt.BuilderFlag.TF32))
        return converted

    monkeypatch.setattr(torch_trt, "convert", recording_convert)
    built = [build(tmp_path / str(x), LINEAR, settings={"precision": x}) for x in (None, "tf32")]
    assert flags == [False, True]
    assert [each.manifest.precision for each in built] == ["float32", "tf32"]


@pytest.mark.parametrize(
    "settings", [{}, SPLIT, SPLIT | {"torch_executed_ops": ["aten.embedding"]}]
)
def test_a_bad_index_is_an_input_error(tmp_path, settings):
    source = """
        def Model(): return nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8))
        def get_inputs(n): return torch.randint(5, (n, 2))
    """
    built = build(tmp_path, source, settings=settings, dims={"n": (1, 4, 9)})
    assert not failures_on_cpu(built)
    assert (engines_of(built)[0]["outputs"][-1]["name"] == "has_bad_index") == (not settings)
    cases = built.cases()
    cases.cases[0].calls[0].inputs["input"][0, 0] = 5
    with pytest.raises(InputError, match=r"^forward: an index is out of range$"):
        failures_on_cpu(built, cases)


@pytest.mark.parametrize("settings", [{}, SPLIT])
def test_indices_that_are_constants_are_checked_too(tmp_path, settings):
    source = with_forward("return x[torch.arange(2).flip(0)] * 2")
    assert not failures_on_cpu(build(tmp_path, source, settings=settings))


def test_the_examples_that_bazel_built():
    linear = Manifest.read(Path("models/linear_trt.manifest.json")).details["methods"]["forward"]
    assert Path("models/linear_trt.engine").read_bytes().startswith(b"vtrt")
    assert linear["engines"][0]["inputs"][0]["profile"] == [[1, 4], [32, 4], [1024, 4]]

    manifest = Manifest.read(Path("models/recommender_trt.manifest.json"))
    (tower,) = manifest.details["methods"]["forward"]["engines"]
    assert manifest.details["methods"]["forward"]["torch"]["aten.embedding.default"] == 3
    assert "aten.scaled_dot_product_attention.default" in tower["operators"]
    assert [[1, 1, 32], [64, 20, 32], [2048, 100, 32]] in [x["profile"] for x in tower["inputs"]]


def test_names_dtypes_and_profiles_follow_the_signature(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("total", torch.zeros(3))
            def forward(self, batch, unused):
                self.total += batch["x"].sum(0)
                twice = batch["n"] * 2
                return {"a": twice, "b": twice, "100%": batch["x"].half(), "same": batch["keep"]}
        def get_inputs(rows):
            tensors = torch.randn(rows, 3), torch.randint(9, (2 * rows + 1,)), torch.ones(2) > 0
            return dict(zip(["x", "n", "keep"], tensors)), torch.randn(1)
    """
    (engine,) = engines_of(build(tmp_path, source, dims={"rows": (1, 4, 9)}))
    assert [tuple(each.values()) for each in engine["inputs"]] == [
        ("state.total", "float32", [3]),
        ("batch.x", "float32", [-1, 3], [[1, 3], [4, 3], [9, 3]]),
        ("batch.n", "int64", [-1], [[3], [9], [19]]),
        ("batch.keep", "bool", [2]),
        ("unused", "float32", [1]),
    ]
    assert [tuple(each.values()) for each in engine["outputs"]] == [
        ("a", "int64", [-1]),
        ("b", "int64", [-1]),
        ("100_", "float16", [-1, 3]),
        ("same", "bool", [2]),
        ("new_state.total", "float32", [3]),
    ]


def test_an_engine_leaves_its_inputs_alone(tmp_path):
    body = "return x[0].slice_scatter(x[1], 2, 3, 4), x[0].index_copy(2, x[2], x[1])"
    inputs = "([torch.randn(1, 2, 8, 4), torch.randn(1, 2, 1, 4), torch.tensor([5])],)"
    (engine,) = engines_of(build(tmp_path, with_forward(body, inputs)))
    assert [each["name"] for each in engine["outputs"]] == ["output.0", "output.1", "has_bad_index"]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_precision_changes_the_matmuls_and_not_the_signature(tmp_path, precision):
    built = build(tmp_path, LINEAR, settings={"precision": precision, "workspace_size": 2**33})
    (engine,) = engines_of(built)
    assert {each["dtype"] for each in engine["inputs"] + engine["outputs"]} == {"float32"}
    assert built.manifest.precision == precision
    assert f"torch.{precision}" in (tmp_path / "debug/forward.py").read_text()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"archs": [86, 90]}, r'has \[90\], but TensorRT for RTX .* `tensorrt = "classic"`'),
        ({"settings": {"hardware_compatible": True}}, "would ignore `hardware_compatible`"),
        ({"settings": {"tensorrt": "classic"}}, "classic, but tensorrt_rtx is installed"),
        ({"settings": {"precision": "int8"}}, "must be tf32, float16 or bfloat16"),
        ({"settings": {"workspace_size": "1G"}}, "must be a positive integer"),
        ({"settings": {"min_block_size": 2}}, "needs `require_full_compilation = False`"),
        ({"options": {"enabled_precisions": []}}, "'enabled_precisions' is unknown"),
        ({"options": {"optimization_level": 5}}, "RTX would ignore 'optimization_level'"),
        ({"options": {"use_fp32_acc": True}}, "would be ignored, as nothing is float16"),
        ({"settings": SPLIT | {"min_block_size": 9}}, "Nothing would run in TensorRT"),
        ({"settings": SPLIT | {"torch_executed_ops": ["relu6"]}}, "has only: aten.linear"),
        ({"settings": SPLIT | {"torch_executed_modules": ["2"]}}, "has only: 0, 1"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, fields, message):
    with pytest.raises(ExportError, match=message):
        build(tmp_path, LINEAR, **fields)


@pytest.mark.parametrize(
    ("body", "message"),
    [("x.lgamma()", "aten.lgamma.default"), ("x.double() + 1", "on torch.float64")],
)
def test_an_operator_that_tensorrt_lacks_is_named(tmp_path, body, message):
    with pytest.raises(
        ExportError, match=f"(?s)does not support:.*{message}.*require_full_compilation"
    ):
        build(tmp_path, with_forward(f"return {body}"))


@pytest.mark.parametrize(
    ("body", "inputs", "message"),
    [
        (
            "x.float() / 255",
            "torch.ones(rows, 2, dtype=torch.uint8)",
            "does not support:\n.* on torch.uint8",
        ),
        ("x[0] * 2", "[torch.ones(rows), torch.ones(2, dtype=torch.uint8)]", "'x.1', which is"),
        ("x[1:] * 2, x.sum(0)", "torch.ones(rows, 2)", "cannot be empty, but 'output.0' can be"),
    ],
)
def test_what_the_runtime_could_not_run_is_refused(tmp_path, body, inputs, message):
    source = with_forward(f"return {body}", f"({inputs},)", sizes="rows")
    with pytest.raises(ExportError, match=message):
        build(tmp_path, source, dims={"rows": (1, 4, 9)})


@pytest.mark.parametrize(
    ("body", "message"),
    [("x @ self.w.t()", "too large for torch.float16"), ("x + self.w", "would change nothing")],
)
def test_a_precision_that_does_not_suit_the_model_is_refused(tmp_path, body, message):
    with pytest.raises(ExportError, match=message):
        build(tmp_path, with_large_weight(body), settings={"precision": "float16"})
