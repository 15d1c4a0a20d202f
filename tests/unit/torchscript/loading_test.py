"""Tests loading and calling the file of a torchscript_module from Python."""

import copy
import shutil
import zipfile

import pytest
import torch

import torch_artifacts
import torch_artifacts.torchscript


def test_the_stock_loader_opens_a_file_that_was_moved_alone_or_saved_again(tmp_path):
    module = torch.jit.load(shutil.copyfile("models/linear_traced.pt", tmp_path / "elsewhere.pt"))
    module.save(tmp_path / "again.pt")
    x, linear = torch.randn(5, 4), torch_artifacts.load("models/linear_aoti.pt2")
    for each in (module, copy.deepcopy(module), torch.jit.load(tmp_path / "again.pt")):
        assert torch.equal(each(x), 2 * linear(x))
    with pytest.raises(RuntimeError, match=r"must have shape \(batch, 4\)"):
        module(torch.randn(5, 3))


def test_the_file_holds_no_path():
    with zipfile.ZipFile("models/linear_traced.pt") as archive:
        assert not [name for name in archive.namelist() if b"execroot" in archive.read(name)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_instances_have_their_own_state(mode):
    with mode():
        greedy, token = torch_artifacts.load("tests/unit/torchscript/greedy.pt"), torch.tensor(3)
    assert [greedy(token, 3).calls, greedy.new_instance()(token, 3).calls] == [8, 8]
    with mode():
        assert greedy(token, 3).calls == 9
        greedy.reset()
    assert greedy(token, 3).calls == 8


def test_a_call_that_fails_half_way_leaves_all_state_as_it_was():
    greedy = torch_artifacts.load("tests/unit/torchscript/greedy.pt")
    undisturbed, tokens = greedy.new_instance(), torch.tensor([3, 1, 4])
    for token in torch.arange(3):
        with pytest.raises(torch_artifacts.InputError, match="an index is out of range"):
            greedy(torch.tensor(10**6), 3)  # It has counted the call by then.
        assert greedy(token, 3) == undisturbed(token, 3)
    assert torch.equal(greedy.start(tokens), undisturbed.start(tokens))


def test_an_embedded_gpu_artifact_reports_the_missing_driver():
    with pytest.raises(torch_artifacts.LoadError, match="NVIDIA's driver"):
        torch_artifacts.load("models/recommender_traced.pt")
