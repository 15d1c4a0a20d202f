"""Makes models from source text, in a test's temporary folder."""

import sys
import textwrap

import pytest

from torch_artifacts.signature import Dim
from torch_exporter import backends, errors
from torch_exporter.capture import warmup
from torch_exporter.capture.capture import capture
from torch_exporter.model.spec import ModelSpec
from torch_exporter.model.user_model import UserModel

# A source that changes within a second would look unchanged to its bytecode.
sys.dont_write_bytecode = True
warmup.warm_up()
# One line, so that a model's own first line is line 2.
_IMPORTS = "import collections, dataclasses, random, torch; from torch import nn"


def load(folder, source, *, dims=None, factory="Model", **attributes):
    (folder / "model.py").write_text(_IMPORTS + textwrap.dedent(source))
    dims = {name: Dim(*sizes) for name, sizes in (dims or {}).items()}
    return UserModel(ModelSpec("model.py", factory, dims=dims, **attributes), folder)


def captured(folder, source, **attributes):
    return capture(load(folder, source, **attributes))


def compile_request(folder, model, **fields):
    """Returns a CompileRequest for a captured model."""
    folders = dict.fromkeys(["code", "debug_files", "scratch"], folder)
    return backends.CompileRequest(
        model.graph, model.signature, model.signature, **folders | fields
    )


def with_forward(body, inputs="torch.randn(3, 4)", parameters="x", sizes=""):
    """Returns the source of a model without weights, whose `forward` is on line 3."""
    return f"""
        class Model(nn.Module):
            def forward(self, {parameters}): {body}
        def get_inputs({sizes}): return {inputs}
    """


def with_layers(layers, body, inputs, sizes=""):
    return f"""
        from torch.nn import functional as F
        class Model(nn.Module):
            def __init__(self): super().__init__(); {layers}
            def forward(self, x): {body}
        def get_inputs({sizes}): return {inputs}
    """


def with_expressions(expressions, inputs, members="pass", dims=None):
    """Each line of `expressions` becomes an output that is named after it."""
    lines = [line.strip() for line in expressions.strip().splitlines()]
    return f"""
        F, nan, inf = nn.functional, torch.nan, torch.inf
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                {members}
            def forward(self, {", ".join(inputs)}):
                return {{{", ".join(f"{line!r}: ({line})" for line in lines)}}}
        def get_inputs({", ".join(dims or {})}): return ({", ".join(inputs.values())},)
    """


def with_large_weight(result):
    """`self.w` is beyond float16, though its matmuls with `x` are not."""
    weight = "self.w = nn.Parameter(torch.eye(4) * 1e5)"
    return with_layers(weight, f"return {result}", "torch.randn(4, 4) / 1000")


def with_bottleneck(channels, kernel, layout, result="y.as_strided([5], [3]) + 0"):
    """`y` comes from an image that has one pixel, if the kernel is 8."""
    return with_layers(
        f"self.down = nn.Conv2d(3, {channels}, {kernel});"
        f" self.up = nn.ConvTranspose2d({channels}, 4, 4)",
        f"y = self.up(self.down(x).relu()); return y.flatten(1), {result}",
        f"torch.randn(2, 3, 8, 8).to(memory_format=torch.{layout})",
    )


def refusal(folder, source, **attributes):
    """Returns what the user is told when capturing fails."""
    with pytest.raises(errors.ExportError) as failure:
        captured(folder, source, **attributes)
    return errors.explain(failure.value, folder)
