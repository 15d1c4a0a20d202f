"""Tests the module of py_artifact_library, and the use of an artifact as an nn.Module."""

import copy
import inspect
import sys
import typing

import odd_py
import pytest
import torch
from odd_names import KEYS, OddNames

import torch_artifacts
import torch_sdk_check


def test_odd_names_are_quoted_and_mapped():
    model, inputs = odd_py.load(), OddNames().forward_inputs()
    expected = OddNames()(**inputs)
    torch.testing.assert_close(
        model.forward(inputs["x"], not_a_name=inputs["not a name"]), expected
    )
    torch.testing.assert_close(model(inputs["x"], not_a_name=inputs["not a name"]), expected)
    torch.testing.assert_close(model(**inputs), expected)
    with pytest.raises(torch_artifacts.InputError, match="mean one argument"):
        model(**inputs, not_a_name=inputs["not a name"])


def test_methods_are_typed():
    hints = typing.get_type_hints(odd_py.Model.forward)
    assert typing.get_type_hints(hints["return"]) == dict.fromkeys(KEYS, torch.Tensor)
    parameters = inspect.signature(odd_py.Model.reset_).parameters
    assert list(parameters) == ["self", "delete", "scale"]
    assert parameters["scale"].kind is inspect.Parameter.KEYWORD_ONLY


def test_a_method_may_be_named_like_one_of_artifact():
    model, inputs = odd_py.load(), OddNames().reset_inputs()
    assert [model.reset_(**inputs).high for _ in range(2)] == [2, 4]
    assert model.new_instance().reset_(**inputs).high == 2
    model.reset()
    assert model.reset_(**inputs).high == 2


def test_an_artifact_is_a_module():
    linear, x = torch_artifacts.load("models/linear_tvm.so"), torch.randn(3, 4)
    whole = torch.nn.Sequential(torch.nn.Identity(), linear, torch.nn.Tanh()).eval()
    assert torch.equal(whole(x), linear(x).tanh()) and not whole.state_dict()
    decoder = torch_artifacts.load("models/decoder_tvm.so")
    assert decoder.decode(torch.tensor(1)).shape == (50,)
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(whole)


@pytest.mark.parametrize("capture", [torch.jit.trace, torch.export.export])
def test_it_cannot_be_traced_into_a_constant(capture):
    whole = torch.nn.Sequential(torch_artifacts.load("models/linear_tvm.so"))
    with pytest.raises(torch_artifacts.InputError, match="Use torchscript_module"):
        capture(whole, (torch.randn(3, 4),))


def test_another_python_is_named(monkeypatch):
    monkeypatch.setattr(sys, "version_info", (3, 12, 1))
    with pytest.raises(ImportError, match=r"for Python 3\.11, but this program runs on 3\.12"):
        torch_sdk_check.require_one_sdk()


def test_a_second_torch_is_named(tmp_path, monkeypatch):
    (tmp_path / "torch-2.9.0.dist-info").mkdir()
    (tmp_path / "torch-2.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=r"and 2\.9\.0, but a process can hold only one"):
        torch_sdk_check.require_one_sdk()
