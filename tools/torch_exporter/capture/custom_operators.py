"""Operators that the model's own code defines, and that no back end has heard of."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import _maybe_get_opdef  # Nothing public gives the function back.
from torch.export import ExportedProgram

from torch_exporter.capture.graph import submodule_of

_BUILT_IN = ("aten", "prims")


def used_in(program: ExportedProgram) -> dict[Any, str]:
    """Each operator, with the submodule that first calls it."""
    found: dict[Any, str] = {}
    for node in _nodes(program):
        # One that writes to an argument has become the argument of another.
        for target in (node.target, *node.args[:1]):
            if isinstance(target, torch._ops.OpOverload) and target.namespace not in _BUILT_IN:
                found.setdefault(target, submodule_of(node))
    return found


def export_inlined(
    export: Callable[[], ExportedProgram], check: Callable[[ExportedProgram], None]
) -> ExportedProgram:
    """Gives a functional graph, with the operators' Python in their place where `check` allows.

    Each trial starts afresh, since tracing a body may leave assumptions about sizes behind.
    """
    program, inlined, tried = _inline(export(), set()), set[Any](), set[Any]()
    while candidates := [each for each in used_in(program) if each not in tried]:
        tried.add(operator := candidates[0])
        if _body(operator):
            with contextlib.suppress(Exception):
                check(trial := _inline(export(), {*inlined, operator}))
                program = trial
                inlined.add(operator)
    return program


def _inline(program: ExportedProgram, operators: set[Any]) -> ExportedProgram:
    while True:
        # A table of decompositions would not reach one that writes to an argument.
        for node in _nodes(program):
            if node.target in operators:
                node.target = _body(node.target) or node.target
                assert node.graph.owning_module
                node.graph.owning_module.recompile()
        composite = [each for each in used_in(program) if each._can_decompose()]
        table = torch.export.default_decompositions() if composite else {}
        program = program.run_decompositions({x: table[x] for x in composite if x in table})
        # A body may call more of them.
        targets = {node.target for node in _nodes(program)}
        called = [each for each in used_in(program) if each in targets]
        if not any(x in operators or (x._can_decompose() and x not in composite) for x in called):
            return program


def _nodes(program: ExportedProgram) -> list[torch.fx.Node]:
    return [node for module in program.graph_module.modules() for node in module.graph.nodes]


def _body(operator: Any) -> Callable[..., Any] | None:
    if definition := _maybe_get_opdef(operator):
        functions = definition._backend_fns
        return functions.get("cpu") or functions.get(None)
    return None
