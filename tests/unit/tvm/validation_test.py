"""Checks what validation accepts and rejects. It uses TVM, which compiles quickest."""

import pytest
import torch
from scratch_models import with_forward, with_layers
from scratch_modules import build

from torch_artifacts.testing.cases import Expected
from torch_artifacts.testing.compare import Tolerances
from torch_exporter.validation.agreement import disagreement

INT8 = {"settings": {"quantize": "int8"}}


def test_an_output_that_is_only_rounding_errors_passes(tmp_path):
    source = with_forward("return (x - x.mean(1, keepdim=True)).sum(1)", "torch.randn(16, 999)")
    built = build(tmp_path, source)
    assert built.failures() and not built.validation_failures()


@pytest.mark.parametrize(
    ("got", "passes"),
    [([1.0, 2, 3, 4.01], True), ([1.0, 2.01, 3, 4], False), ([1.0, 2, 3, torch.nan], False)],
)
def test_rounding_excuses_only_the_elements_that_it_moves(got, passes):
    want, rounded = (Expected.of("y", torch.tensor([1.0, 2, 3, last])) for last in (4, 4.005))
    problem = disagreement(torch.tensor(got), want, [rounded], Tolerances("float32"))
    assert (problem is None) == passes


def test_a_mask_does_not_excuse_the_other_elements():
    want = torch.tensor([0.5, -1e9, -1e9, -1e9])
    rounded = Expected.of("y", want * (1 + 2**-21))
    assert disagreement(want + 0.1, Expected.of("y", want), [rounded], Tolerances("float32"))


def test_ties_may_come_in_any_order(tmp_path):
    body = "ties = x.relu().floor(); return x[ties.topk(40).indices], ties.argsort()"
    assert not build(tmp_path, with_forward(body, "torch.randn(99)")).validation_failures()


def test_calibration_is_cropped_to_the_dims_and_makes_a_sequence(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.f, self.total, self.step = nn.Linear(64, 16), nn.Buffer(torch.zeros(16)), 1
            def forward(self, x):
                y = self.f(x) + self.total
                self.total += self.step
                return y
        def get_inputs(rows): return torch.randn(rows, 64)
        def data(): yield torch.randn(8, 64)
    """
    fields = {"dims": {"rows": (1, 4, 8)}, "narrowed": {"rows": (2, 2, 2)}, "calibration": "data"}
    built = build(tmp_path, source, request=INT8, seed=0, **fields)
    assert not built.validation_failures()
    built.model.module.step = 0
    assert "sequence of `calibration`', call 2" in built.validation_failures()[0]


def test_a_fault_that_shows_only_in_a_later_call_fails(tmp_path):
    layers = "self.register_buffer('total', torch.zeros(4)); self.step = 1"
    body = "old = self.total.clone(); self.total += x * self.step; return old"
    built = build(tmp_path, with_layers(layers, body, "torch.randn(4)"))
    assert not built.validation_failures()
    built.model.module.step = 1.001
    assert [line[:24] for line in built.validation_failures()] == [
        f"case 'sequence', call {number} " for number in (2, 3)
    ]


def test_a_model_with_branches_gets_its_simulated_rounding(tmp_path):
    body = "return torch.cond(x.sum() > 0, torch.sin, torch.cos, ((x - x.mean()).sum(),)) - 1"
    assert not build(tmp_path, with_forward(body, "torch.randn(999)")).validation_failures()


@pytest.mark.parametrize(("signal", "passes"), [(1, True), (1e-3, False)])
def test_int8_must_keep_the_order_of_scores(tmp_path, signal, passes):
    """One large weight sets the int8 scale. Smaller ones tell the scores apart."""
    layers = f"self.w = nn.Parameter(torch.randn(64, 16) * {signal}); self.w.data[0] = 3"
    body = "y = nn.functional.pad(x, (1, 0), value=3.0) @ self.w; return y[:1], y[:3], y"
    built = build(tmp_path, with_layers(layers, body, "torch.randn(63)"), request=INT8, seed=0)
    found = built.validation_failures()
    if passes:
        assert not found
    else:
        for name in "output.0", "output.1", "output.2":
            assert any(name in line and "their order is lost" in line for line in found)


def test_int8_must_keep_the_size_of_a_single_logit(tmp_path):
    source = with_layers("self.f = nn.Linear(64, 4)", "return self.f(x)[0] + 9", "torch.randn(64)")
    built = build(tmp_path, source, request=INT8, seed=0)
    assert not built.validation_failures()
    built.model.module.f.bias.data += 9
    assert "errors are about 9" in built.validation_failures()[0]
