"""Branches, loops, and sizes that depend on a tensor's values. module.py turns them into Relax."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from torch_artifacts.signature import Dim
from torch_kernels.ir.in_place import InPlace, live_calls, update_in_place
from torch_kernels.ir.kernel import Buffer
from torch_kernels.ir.method import Call, Method
from torch_kernels.ir.sizes import UNBOUNDED
from torch_kernels.ir.values import Value

Subgraph = Callable[..., list[Value]]  # Adds kernels to the method, and returns its results.


@dataclasses.dataclass(frozen=True)
class Block:
    """Calls that run as a function of their own."""

    kernels: InPlace
    results: Sequence[Buffer] = ()

    def captured(self) -> list[Any]:
        """Returns the buffers and symbols that it takes from outside."""
        own: set[Any] = set()
        found = []
        for call in self.kernels.calls:
            found += [x for x in call.needs() if x not in own and x not in self.kernels.buffers]
            own.update(call.provides())
        return list(dict.fromkeys([*found, *self.kernels.buffers.values()]))


@dataclasses.dataclass(frozen=True)
class Choice:
    test: Buffer
    branches: tuple[Block, Block]


@dataclasses.dataclass(frozen=True)
class Loop:
    """Runs the body for as long as `test` is true. The body overwrites that and what is carried."""

    test: Buffer
    body: Block
    kernel: Call | None  # The whole loop as one kernel, if the target has made one.


def define_symbol(method: Method, symbol: sympy.Symbol, known: Dim, value: Value) -> None:
    """Gives the symbol the value of a 0-d tensor. Fails the call if that is out of its range."""
    if not symbol.is_integer:
        value = method.map(
            lambda x: x.bitcast(torch.int64), [value], torch.int64, inputs_as=[torch.float64]
        )
    stored = method.copy(method.cast(value, torch.int64), ())
    for bound, is_lower in ((known.min, True), (known.max, False)):
        if symbol.is_integer and abs(bound) < UNBOUNDED:
            low, high = (bound, stored) if is_lower else (stored, bound)
            holds = method.map(
                lambda a, b: a <= b, [low, high], torch.bool, inputs_as=[torch.int64] * 2
            )
            method.require(holds, "a size that depends on values is out of the model's range")
    assert stored.buffer
    method.calls.append(Call("define", None, [stored.buffer], (), False, defines=symbol))
    method.ranges.symbols[symbol] = known
    method.ranges.data_dependent.add(symbol)


@contextlib.contextmanager
def _own_calls(method: Method) -> Iterator[list[Call]]:
    """Collects the calls apart from the method's, and forgets what they have computed."""
    outer = method.calls, method.is_in_branch, method.ranges.symbols
    method.calls, method.is_in_branch = [], True
    method.ranges.symbols = dict(method.ranges.symbols)
    try:
        yield method.calls
    finally:
        method.calls, method.is_in_branch, method.ranges.symbols = outer


def _flag(method: Method, test: Value) -> Value:
    test = method.readable(method.cast(test, torch.bool))
    return method.copy(test.view((), lambda _: [0] * test.rank), ())


def _buffers(values: Sequence[Value]) -> list[Buffer]:
    return [each.buffer for each in values if each.buffer]


def _new_buffers(
    method: Method, values: Sequence[Value], calls: Sequence[Call], kept: Sequence[Value] = ()
) -> list[Value]:
    """Returns each value in a row-major buffer of its own that these calls write, unless `kept`."""
    results: list[Value] = []
    for value, old in zip(values, [*kept, *[None] * len(values)], strict=False):
        is_own = any(value.buffer in call.outputs for call in calls)
        taken: set[Buffer | None] = {*_buffers(results), *([] if is_own else [value.buffer])}
        results.append(value if value is old else method.unaliased(value, range(value.rank), taken))
    return results


def choose(method: Method, test: Value, first: Subgraph, second: Subgraph) -> list[Buffer]:
    """Runs one of the two, and returns its results as row-major buffers of unknown length."""
    (flag,), blocks = _buffers([_flag(method, test)]), []
    for branch in (first, second):
        with _own_calls(method) as calls:
            results = _buffers(_new_buffers(method, branch(), calls))
        blocks.append(Block(InPlace(live_calls(calls, results), {}, False), results))
    outputs = [Buffer(each.dtype, each.length) for each in blocks[0].results]
    _add(method, Choice(flag, (blocks[0], blocks[1])), blocks, [flag], outputs)
    return outputs


def loop(method: Method, test: Subgraph, body: Subgraph, initial: Sequence[Value]) -> list[Value]:
    """Returns the carried values once `test` is false of them. A scatter updates them in place."""
    carried = [method.copy(each, range(each.rank)) for each in initial]
    before = dict(method.ranges.symbols)
    flag = _flag(method, *test(*carried))
    method.ranges.symbols = before  # Each run of the test computes its own.
    method.state.update(_buffers(carried))
    with _own_calls(method) as calls:
        new = _new_buffers(method, body(*carried), calls, carried)
        changes = dict(zip(_buffers(carried), _buffers(new), strict=True))
        step = update_in_place(calls, _buffers(new), changes)
        for old, value in zip(carried, new, strict=True):
            if value is not old and value.buffer not in step.buffers:
                step.calls.append(method.overwrite(old, value))
    with _own_calls(method) as calls:
        holds = _flag(method, *test(*carried))
        step.calls.extend([*live_calls(calls, [holds.buffer]), method.overwrite(flag, holds)])
    method.state.difference_update(_buffers(carried))
    updated = _buffers([flag, *carried])
    kernel = method.target.loop_kernel(method, updated, step)
    _add(
        method, Loop(updated[0], Block(step, updated[:1]), kernel), [Block(step)], updated, updated
    )
    return carried


def _add(
    method: Method,
    function: Any,
    blocks: Sequence[Block],
    inputs: Sequence[Buffer],
    outputs: Sequence[Buffer],
) -> None:
    captured = [*inputs, *(each for block in blocks for each in block.captured())]
    has_check = any(call.is_check for block in blocks for call in block.kernels.calls)
    method.calls.append(
        Call("control_flow", function, list(dict.fromkeys(captured)), outputs, has_check)
    )
