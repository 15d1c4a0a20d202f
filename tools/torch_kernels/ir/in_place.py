"""Turns a copy that a scatter then updates into an update of the original, where that is safe.

Operators are lowered as pure functions, so each scatter first copies its operand. Lazy values are
read late, in the kernel that needs them. Only the finished list of calls therefore shows whether
anything still reads the operand.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch_kernels.ir.kernel import Buffer
from torch_kernels.ir.method import Call


@dataclasses.dataclass(frozen=True)
class InPlace:
    calls: list[Call]
    buffers: Mapping[Buffer, Buffer]  # For each copy that was dropped, the state that it now is.
    may_fail_after_writing: bool


def live_calls(calls: Sequence[Call], results: Sequence[Any]) -> list[Call]:
    """Returns the checks, and the calls that they or the results depend on."""
    wanted: set[Any] = set(results)
    kept = []
    for call in reversed(calls):
        if call.is_check or wanted.intersection(call.provides()):
            wanted.update(call.needs())
            kept.append(call)
    return kept[::-1]


def update_in_place(
    calls: Sequence[Call], results: Sequence[Any], state: Mapping[Buffer, Buffer]
) -> InPlace:
    """Drops the copies that lead from old to new state. `state` maps each old buffer to its new."""
    calls = live_calls(calls, results)
    copies = {call.outputs[0]: call for call in calls if call.copy_of}
    chains = {old: _chain(old, new, copies) for old, new in state.items()}
    if not any(chains.values()):
        return InPlace(calls, {}, False)
    calls = _checks_first(calls, {call.outputs[0] for chain in chains.values() for call in chain})
    buffers: dict[Buffer, Buffer] = {}
    for old, chain in chains.items():
        for copy in chain:
            # The copy must stay if its source is read later, or if it is itself another result.
            is_read = any(copy.copy_of in call.inputs for call in calls[calls.index(copy) + 1 :])
            if is_read or (copy is not chain[-1] and copy.outputs[0] in results):
                break
            buffers[copy.outputs[0]] = old
    calls = [call for call in calls if not (call.copy_of and call.outputs[0] in buffers)]
    writes = [n for n, call in enumerate(calls) if not buffers.keys().isdisjoint(call.outputs)]
    # A GPU's checks reach the host only after all kernels have run.
    checks = [len(calls) if x.on_host else n for n, x in enumerate(calls) if x.is_check]
    return InPlace(calls, buffers, bool(writes and checks) and max(checks) > min(writes))


def _chain(old: Buffer, new: Buffer | None, copies: Mapping[Buffer, Call]) -> list[Call]:
    """Returns the copies from `old` to `new` in order, or none if it was computed otherwise."""
    chain: list[Call] = []
    while new and new in copies:
        chain.insert(0, copies[new])
        new = chain[0].copy_of
    return chain if new is old else []


def _checks_first(calls: Sequence[Call], written: set[Buffer]) -> list[Call]:
    """Moves each check that does not read new state to the front, so a failed call writes nothing.

    The calls that such a check needs move with it.
    """
    late: set[Any] = set(written)
    early = []
    for call in calls:
        if late.isdisjoint([*call.needs(), *call.outputs]):
            early.append(call)
        else:
            late.update(call.provides())
    first = dict.fromkeys(live_calls(early, []))
    return [*first, *(call for call in calls if call not in first)]
