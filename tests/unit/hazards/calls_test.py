"""Tests bad inputs, state and threads on each CPU back end. calls_test.cc does so from C++."""

import concurrent.futures
import dataclasses
import re
import sys

import ml_dtypes
import numpy
import pytest
import safetensors.torch
import torch
from artifacts import BACKENDS, check_forward, each_backend, forward_inputs, manifest_of

import torch_artifacts

pytestmark = each_backend
COUNT_INPUTS = (
    torch.tensor([1, 2**53 + 1]),
    torch.tensor([True, False]),
    torch.tensor([0.5, 1024]).half(),
    torch.tensor([1.5, 2.0**100]).bfloat16(),
    torch.tensor(0.25),
    torch.zeros(0, 3),
)


@pytest.fixture
def artifact(backend):
    return torch_artifacts.load(manifest_of(backend))


def count(artifact):
    return artifact.count(*COUNT_INPUTS).encoded.last_hidden_state.item()


def test_bad_tensors(artifact):
    for x, message in [
        (torch.ones(3, 4).double(), "forward: input 'x' must be float32, got float64"),
        (torch.ones(3, 5), "input 'x' must have shape (batch, 4), got (3, 5)"),
        (torch.ones(4), "input 'x' must have shape (batch, 4), got (4)"),
        (torch.ones(3, 4, device="meta"), "input 'x' must be on cpu, got meta"),
        (torch.ones(3, 4).to_sparse(), "must be a dense tensor"),
        ([[1.0] * 4] * 3, "input 'x' must be a tensor or an array, got list"),
        (torch.ones(0, 4), "dim 'batch' must be from 1 to 16, but input 'x' makes it 0"),
        (torch.ones(17, 4), "dim 'batch' must be from 1 to 16, but input 'x' makes it 17"),
        (torch.ones(2, 4), "dim 'batch' (1 to 16) is 2 in input 'x' but 3 in input 'y'"),
    ]:
        with pytest.raises(torch_artifacts.InputError, match=re.escape(message)):
            artifact(x, *forward_inputs()[1:])


def test_any_strides_give_the_same_result(artifact):
    x, y, image = forward_inputs()
    for stored in (
        x.T.contiguous().T,
        x.repeat(1, 2)[:, 4:],
        torch.cat([torch.ones(1), x.flatten()])[1:].view(3, 4),
        x[:1].expand(3, 4),
        x.clone().requires_grad_(),
    ):
        check_forward(artifact, stored, y, image.contiguous())


@pytest.mark.parametrize("batch", [1, 2, 16])
def test_eval_mode_and_aliased_example_inputs_work_at_every_size(artifact, batch):
    check_forward(artifact, *forward_inputs(batch))


class OnlyDlpack:
    """A tensor of some other library."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_arrays_in_any_form_give_arrays(artifact):
    x, y, image = forward_inputs()
    expected, array = [each.numpy() for each in artifact(x, y, image)], x.numpy()
    unaligned = numpy.frombuffer(b" " + array.tobytes(), numpy.float32, offset=1).reshape(3, 4)
    for stored in (
        array,
        numpy.asfortranarray(array),
        array[::-1, ::-1].copy()[::-1, ::-1],
        numpy.frombuffer(array.tobytes(), numpy.float32).reshape(3, 4),  # It is read-only.
        unaligned,
        OnlyDlpack(x),
    ):
        for each in image, image.contiguous():
            results = artifact(stored, y.numpy(), each.numpy()[::-1])
            assert all(
                type(result) is numpy.ndarray and result.flags.writeable for result in results
            )
            numpy.testing.assert_equal(list(results), expected)
        # One torch tensor among the inputs is enough to get torch tensors.
        assert artifact(stored, y, image)[0].equal(torch.from_numpy(expected[0]))


def test_arrays_of_each_dtype(artifact):
    expected = artifact.new_instance().method("count").call_flat(COUNT_INPUTS)
    for convert in OnlyDlpack, as_array:
        results = (
            artifact.new_instance().method("count").call_flat(list(map(convert, COUNT_INPUTS)))
        )
        for result, tensor in zip(results, expected, strict=True):
            numpy.testing.assert_array_equal(result, as_array(tensor), strict=True)


def as_array(tensor):
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def test_bad_arrays(artifact):
    _, y, image = (each.numpy() for each in forward_inputs())
    for x, message in [
        (numpy.ones((3, 4)), "forward: input 'x' must be float32, got float64"),
        (numpy.ones((3, 4), ">f4"), "input 'x' must be float32, got >f4"),
        (OnlyDlpack(torch.ones(3, 4).int()), "input 'x' must be float32, got int32"),
        (OnlyDlpack(torch.ones(3, 4).bfloat16()), "input 'x' must be a dense float32"),
        (numpy.ma.ones((3, 4), numpy.float32), "input 'x' is a masked array"),
        (numpy.float32(1), "input 'x' must have shape (batch, 4), got ()"),
        (numpy.ones((17, 4), numpy.float32), "dim 'batch' must be from 1 to 16"),
    ]:
        with pytest.raises(torch_artifacts.InputError, match=re.escape(message)):
            artifact(x, y, image)


def test_saved_state_forks_an_instance_on_any_backend(artifact):
    three = torch.tensor([3])
    count(artifact), artifact.vote(three, three)
    saved = artifact.save_state()
    assert (count(artifact), artifact.vote(three, three)) == (9, 2)
    others = (torch_artifacts.load(manifest_of(each)) for each in BACKENDS)
    for fork in artifact.new_instance(), artifact, *others:
        fork.load_state(buffer := bytearray(saved))
        buffer[:] = bytes(len(buffer))
        with pytest.raises(torch_artifacts.InputError):
            fork.vote(three, torch.tensor([2**14]))
        assert fork.save_state() == saved
        assert (count(fork), fork.vote(three, three)) == (9, 2)
    tensors = safetensors.torch.load(saved)
    assert tensors["calls"] == 8 and tensors["tally"].nonzero().tolist() == [[3]]


def test_other_bytes_are_refused_as_state(artifact):
    saved = artifact.save_state()
    weights = re.search(rb'"weights": "(\w+)"', saved)[1]
    count(artifact)
    for changed, message in [
        (saved[:-1], "were cut short"),
        (b"", "not the bytes that save_state returned"),
        ("state.bin", "not the bytes that save_state returned"),
        (safetensors.torch.save({"calls": torch.tensor(0)}), "not the bytes that save_state"),
        (saved.replace(b'version": "1', b'version": "2'), "format version 2. Upgrade"),
        (saved.replace(b"tally", b"other"), "'tally' is absent there, but int64 [16384] here"),
        (saved.replace(b'"I64"', b'"F64"'), "'calls' is float64 [] there, but int64 [] here"),
        (saved.replace(weights, weights[::-1]), "by a model with other weights"),
    ]:
        with pytest.raises(torch_artifacts.InputError, match=re.escape(message)):
            artifact.load_state(changed)
    assert count(artifact) == 9


def test_state(artifact):
    assert [count(artifact) for _ in range(3)] == [8, 9, 10]
    assert count(artifact.new_instance()) == 8
    artifact.reset()
    assert [count(artifact) for _ in range(3)] == [8, 9, 10]


def test_a_call_that_fails_half_way_leaves_the_state_as_it_was(artifact):
    good, bad = torch.tensor([3]), torch.tensor([2**14])
    for votes in range(1, 300):  # Enough calls for recovery to take several snapshots.
        assert artifact.vote(good, good) == votes
        if votes % 97 < 2:
            with pytest.raises(torch_artifacts.InputError, match="vote: an index is out of range"):
                artifact.vote(good, bad)


def test_results_keep_their_structure_and_dtypes_without_the_models_libraries(artifact):
    result = artifact.count(*COUNT_INPUTS)
    assert "transformers" not in sys.modules and "hazards" not in sys.modules
    assert dataclasses.is_dataclass(result) and (result.nothing, result.version) == (None, 3)
    assert result.encoded[0] is result.encoded["last_hidden_state"]
    assert result.encoded.attentions is None and result.halves._fields == ("first", "second")
    expected = {
        "first": torch.tensor([1.5, 1025]).half(),
        "second": torch.tensor([3, 2.0**101]).bfloat16(),
        "ids": torch.tensor([2**40 + 1, 2**53 + 2**40 + 1]),
        "mask": torch.tensor([False, True]),
        "scalar": torch.tensor(0.5),
        "empty": torch.zeros(0, 3),
    }
    torch.testing.assert_close(result.halves._asdict() | result.others, expected, rtol=0, atol=0)


def test_eight_threads_load_and_call_at_once(backend, artifact):
    def load_and_call(_):
        check_forward(torch_artifacts.load(manifest_of(backend)), *forward_inputs())

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(load_and_call, range(8)))
        list(pool.map(lambda n: check_forward(artifact, *forward_inputs(n % 16 + 1)), range(200)))
        assert sorted(pool.map(lambda _: count(artifact), range(200))) == list(range(8, 208))
