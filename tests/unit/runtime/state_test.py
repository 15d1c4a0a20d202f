"""Tests the state handling that loaders inherit from BaseProgram."""

from pathlib import Path

import numpy
import pytest

from torch_artifacts import InputError, Manifest
from torch_artifacts.backends import BaseProgram


class Counter(BaseProgram):
    """Adds one to its state and returns it. It can be made to fail after doing so."""

    def __init__(self, in_place):
        signature = Manifest.read(Path("tests/unit/aoti/counter_aoti.manifest.json")).signature
        spec = signature.state[0]
        super().__init__(signature, {spec.name: numpy.zeros(spec.shape, spec.dtype)})
        self.needs_recovery, self.fails = in_place, False

    def run(self, method, state, inputs):
        count = numpy.add(state[0], 1, out=state[0] if self.needs_recovery else state[0].copy())
        if self.fails:
            raise InputError("a bad index")
        return [count.copy()] if self.needs_recovery else [count.copy(), count]


@pytest.fixture(params=[False, True], ids=["returned", "in place"])
def program(request):
    return Counter(request.param)


def count(session):
    (result,) = session.run("forward", [])
    return result.item()


def test_sessions_are_independent_and_can_be_reset(program):
    first, second = program.new_session(), program.new_session()
    assert [count(first), count(first), count(second)] == [1, 2, 1]
    first.reset()
    assert [count(first), count(second)] == [1, 2]


def test_later_calls_do_not_change_a_snapshot(program):
    session = program.new_session()
    count(session)
    snapshot = session.snapshot()
    for _ in range(2):
        assert count(session) == 2
        session.restore(snapshot)


def test_a_failed_call_leaves_the_state_as_it_was(program):
    session = program.new_session()
    count(session)
    program.fails = True
    with pytest.raises(InputError):
        count(session)
    program.fails = False
    assert count(session) == 2
