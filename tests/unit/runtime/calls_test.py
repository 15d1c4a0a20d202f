"""Tests calls through the Python runtime: argument checks, pytrees, state and layouts."""

import dataclasses
import re

import pytest
import torch
from models import linear_py

import torch_artifacts


@pytest.fixture(scope="module")
def linear():
    return linear_py.load()


@pytest.fixture(scope="module")
def awkward():
    return torch_artifacts.load("tests/unit/aoti/awkward_aoti.pt2")


def awkward_arguments(**changes):
    features = {"dense": torch.randn(3, 4), "größe ids": torch.randint(10, (3, 2))}
    pairs = [torch.randn(6, 4), torch.zeros(0, 2)]
    return {"features": features, "pairs": pairs, "negate": True} | changes


def refused(message):
    return pytest.raises(torch_artifacts.InputError, match=re.escape(message))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pairs": [torch.ones(4, 4), torch.ones(0, 2)]}, "is 3 in input 'features.dense' but 2"),
        ({"pairs": [torch.ones(7, 4), torch.ones(0, 2)]}, "must have shape (2*batch, 4)"),
        ({"pairs": [torch.ones(6, 4)]}, "'pairs' must be a list of 2, got a list of 1"),
        ({"features": {}}, "'features' must be a dict with keys"),
        ({"negate": False}, "'negate' was compiled as True, got False"),
        ({"other": 1}, "call it as forward(features, pairs, negate=...)"),
    ],
)
def test_arguments_with_the_wrong_structure(awkward, changes, message):
    with refused(message):
        awkward(**awkward_arguments(**changes))


def test_missing_argument_and_method(linear):
    with refused("argument 'input' is missing"):
        linear()
    with refused("there is no method 'encode'; the artifact has forward"):
        linear.method("encode")


def test_results_keep_their_pytree_structure(awkward):
    arguments = awkward_arguments()
    dense = arguments["features"]["dense"]
    result = awkward(arguments["features"], arguments["pairs"], negate=True)
    assert dataclasses.is_dataclass(result) and type(result).__name__ == "Result"
    assert (result.bounds.low, result.bounds[1]) == (dense.min(), dense.max())
    assert (result.nothing, result.extras["rows"], result.extras["version"]) == (None, 3, 3)


def test_results_belong_to_the_caller(awkward):
    arguments = awkward_arguments()
    before, expected = arguments["features"]["dense"].clone(), awkward(**arguments).scores
    extras = awkward(**arguments).extras
    for name in "input", "weight", "literal":
        extras[name].zero_()
    again = awkward(**arguments)
    assert arguments["features"]["dense"].equal(before) and again.scores.equal(expected)
    assert again.extras["literal"].tolist() == [1.5, 2.5]


def test_an_index_out_of_range_raises_and_harms_nothing(awkward):
    arguments = awkward_arguments()
    expected = awkward(**arguments).scores
    features = arguments["features"] | {"größe ids": torch.full((3, 2), 10)}
    with pytest.raises(torch_artifacts.InputError, match="an index is out of range"):
        awkward(**arguments | {"features": features})
    assert awkward(**arguments).scores.equal(expected)


def test_state():
    counter = torch_artifacts.load("tests/unit/aoti/counter_aoti.pt2")
    assert [counter() for _ in range(3)] == [8, 9, 10]
    assert counter.new_instance()() == 8
    assert counter.method("model_peek")() == 10
    counter.reset()
    assert counter() == 8


def test_the_callers_autocast_changes_nothing():
    model, image = (
        torch_artifacts.load("tests/unit/aoti/convolutions_aoti.pt2"),
        torch.randn(2, 1, 12, 16),
    )
    with torch.autocast("cpu"):
        result, _ = model(image)
    assert result.equal(model(image)[0])


def test_thread_count_is_restored():
    path, image = "tests/unit/aoti/convolutions_aoti.pt2", torch.randn(1, 1, 12, 16)
    before = torch.get_num_threads()
    result = torch_artifacts.load(path, threads=before + 1)(image)
    assert torch.get_num_threads() == before
    torch.testing.assert_close(result, torch_artifacts.load(path)(image))


def test_cached_guards_do_not_accept_different_inputs(linear):
    x = torch.randn(4, 4)
    expected = linear(x)
    with refused("must be float32, got int32"):
        linear(x.int())
    with refused("must be on cpu, got meta"):
        linear(x.to("meta"))
    for other in (
        x.to_mkldnn(),
        x.to_sparse(),
        x.to_sparse_csr(),
        torch.nested.nested_tensor([*x]),
    ):
        with refused("must be a dense tensor"):
            linear(other)
    for same_values in (x.T.contiguous().T, (-x)._neg_view(), x.clone().requires_grad_()):
        assert linear(same_values).equal(expected) and linear(same_values).equal(expected)


def test_an_input_in_the_compiled_layout_is_not_copied(linear):
    x = torch.randn(5, 4)
    with torch.profiler.profile(record_shapes=True) as fitting:
        linear(x), linear(x[2:])
    y = torch.randn(4, 5).T
    with torch.profiler.profile(record_shapes=True) as transposed:
        linear(y)
    copies = [
        sum(each.name == "aten::copy_" and each.input_shapes[0][1:] == [4] for each in x.events())
        for x in (fitting, transposed)
    ]
    assert copies == [0, 1]
