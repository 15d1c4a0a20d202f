"""Adds `while_loop` to ExecuTorch, whose emitter has jumps for `cond` and `scan` alone.

The program uses only standard instructions, so the stock runtime runs it. The emitter and the
memory planner are private, and tests/conformance fails if they move.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from executorch.exir import memory, memory_planning, schema
from executorch.exir.emit._emitter import _Emitter
from torch.fx import Node

_aten, _WHILE_LOOP = torch.ops.aten, torch.ops.higher_order.while_loop


@contextlib.contextmanager
def with_while_loops() -> Iterator[None]:
    emit_others = _Emitter._emit_control_flow

    def emit(emitter: Any, target: Any, args: Any, kwargs: Any) -> Any:
        is_loop = target is _WHILE_LOOP
        return _emit_loop(emitter, *args) if is_loop else emit_others(emitter, target, args, kwargs)

    with (
        mock.patch.object(_Emitter, "_emit_control_flow", emit),
        mock.patch.object(memory_planning, "exir_while", _WHILE_LOOP),
    ):
        yield


def _emit_loop(emitter: Any, test: Any, body: Any, initial: Any, operands: Any) -> Any:
    """Emits the loop. The node's own results hold the carried values."""
    instructions, carried = (
        emitter.chain.instructions,
        list(emitter._emit_spec(emitter.node.meta["spec"])),
    )

    def position() -> int:
        return int(emitter.instruction_start_offset + len(instructions))

    def inline(module: Any) -> Any:
        state = emitter.emitter_state, emitter.program_state
        inner = _BodyEmitter(module, *state, position(), [*carried, *operands])
        inner.run()
        emitter._merge_chain(inner.chain)
        return inner.concrete_output_ids

    def carry(values: Any) -> None:
        for value, destination in zip(values, carried, strict=True):
            if value.id != destination.id:
                no_format = emitter._emit_evalue(schema.EValue(schema.Null()))
                _call(emitter, "aten::clone", "out", value, no_format, destination, destination)

    carry(initial)
    start, (holds,) = position(), inline(test)
    instructions.append(schema.Instruction(leave := schema.JumpFalseCall(holds.id, 0)))
    carry(inline(body))
    never = emitter._emit_evalue(schema.EValue(schema.Bool(False)))
    instructions.append(schema.Instruction(schema.JumpFalseCall(never.id, start)))
    leave.destination_instruction = position()
    return carried


def _call(emitter: Any, name: str, overload: str, *arguments: Any) -> None:
    index, _ = emitter._get_operator(name, overload)
    emitter.chain.instructions.append(
        schema.Instruction(schema.KernelCall(index, [x.id for x in arguments]))
    )


class _BodyEmitter(_Emitter):  # type: ignore[misc]
    """Writes a row of a carried tensor in place. A scan would otherwise copy all rows each step."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if not _writes_carried_row(self.node):
            return super().call_function(target, args, kwargs)
        stack, (row,), values = args[:3]
        lists = (schema.OptionalTensorList([row.id]), schema.Bool(False))
        indices, accumulate = (self._emit_evalue(schema.EValue(each)) for each in lists)
        _call(self, "aten::index_put_", "", stack, indices, values, accumulate, stack)
        return stack


def _writes_carried_row(node: Any) -> bool:
    if node.target is not _aten.index_put.out or any(node.args[3:]) or len(node.args[1]) != 1:
        return False
    stack, (row,), values = node.args[:3]
    pairs = zip(
        node.graph.find_nodes(op="placeholder"), node.graph.output_node().args[0], strict=False
    )
    readers: list[Node] = [
        x for x in stack.users if x.target not in (_aten.sym_size.int, memory.free)
    ]
    shapes = [list(each.meta["spec"].shape) for each in (stack, row, values)]
    return (stack, node) in pairs and readers == [node] and shapes[1:] == [[1], [1, *shapes[0][1:]]]
