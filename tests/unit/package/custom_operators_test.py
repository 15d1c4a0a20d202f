"""Tests custom operators that the model defines in Python."""

import itertools

import pytest
from scratch_artifacts import Built
from scratch_models import captured

from torch_exporter.capture import graph_json
from torch_exporter.errors import ExportError

SOURCE = """
    @torch.library.custom_op("{library}::twist", mutates_args={mutates})
    def twist(x: torch.Tensor, by: float) -> torch.Tensor:
        {body}
    twist.register_fake(lambda x, by: torch.empty_like(x))
    class Twist(nn.Module):
        def forward(self, x):
            y = x + 1
            return torch.ops.{library}.twist(y, 2.0) + y
    def Model(): return nn.Sequential(Twist())
    def get_inputs(batch): return torch.randn(batch, 3)
"""
_libraries = (f"library{number}" for number in itertools.count())


def source(body, mutates=()):
    return SOURCE.format(library=next(_libraries), body=body, mutates=mutates)


@pytest.mark.parametrize(
    ("body", "mutates"), [("return x.sin() * by", ()), ("return x.mul_(by).cos()", ["x"])]
)
def test_a_traceable_operator_is_inlined(tmp_path, body, mutates):
    built = Built(tmp_path, source(body, mutates), "package", ["m.pt"], dims={"batch": (1, 2, 9)})
    assert not built.failures() and "library" not in (tmp_path / "graph").read_text()


def test_an_operator_may_call_another_or_be_composite(tmp_path):
    text = """
        torch.library.define("nested::inner", "(Tensor x) -> Tensor")
        torch.library.impl("nested::inner", "CompositeImplicitAutograd", lambda x: x.cos())
        @torch.library.custom_op("nested::outer", mutates_args=())
        def outer(x: torch.Tensor) -> torch.Tensor: return torch.ops.nested.inner(x) + 1
        outer.register_fake(torch.empty_like)
        class Model(nn.Module):
            def forward(self, x): return outer(x)
        def get_inputs(): return torch.randn(3)
    """
    assert not Built(tmp_path, text, "package", ["m.pt"]).failures()


@pytest.mark.parametrize(
    "body",
    [
        "return torch.from_numpy(x.numpy() * by)",
        "return x * by if x.sum() > 0 else -x",
        "return torch.stack([row * by for row in x])",
        "return x * by if len(x) > 5 else -x",
    ],
)
def test_an_untraceable_operator_is_refused_unless_the_models_code_is_packaged(tmp_path, body):
    text = graph_json.dumps(captured(tmp_path, source(body), dims={"batch": (1, 2, 9)}).graph)
    with pytest.raises(ExportError, match=r"(?s)::twist \(in submodule '0'\).*preserve_structure"):
        graph_json.loads(text)
    assert "twist" in str(graph_json.loads(text, with_model=True).methods["forward"].program.graph)
