"""Finds the custom operators that a model calls, and inlines them, since no back end has them."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch._library.custom_ops import _maybe_get_opdef  # No public API returns the function.
from torch.export import ExportedProgram

from torch_exporter.capture.graph import all_nodes, submodule_of

_BUILT_IN = ("aten", "prims")


def used_in(program: ExportedProgram) -> dict[Any, str]:
    """Returns each custom operator of the program, with the submodule that first calls it."""
    found: dict[Any, str] = {}
    for node in all_nodes(program.graph_module):
        # Functionalization wraps a mutating operator, which is then the wrapper's first argument.
        for target in (node.target, *node.args[:1]):
            if isinstance(target, torch._ops.OpOverload) and target.namespace not in _BUILT_IN:
                found.setdefault(target, submodule_of(node))
    return found


def export_inlined(
    export: Callable[[], ExportedProgram], check: Callable[[ExportedProgram], None]
) -> ExportedProgram:
    """Returns a functional graph, with each custom operator inlined if `check` then passes.

    Each attempt exports again, since tracing an operator's body may leave guards behind.
    """
    program, inlined, tried = _inline(export(), set()), set[Any](), set[Any]()
    while candidates := [each for each in used_in(program) if each not in tried]:
        tried.add(operator := candidates[0])
        if _body(operator):
            with contextlib.suppress(Exception):
                check(attempt := _inline(export(), {*inlined, operator}))
                program = attempt
                inlined.add(operator)
    return program


def _inline(program: ExportedProgram, operators: set[Any]) -> ExportedProgram:
    """Returns the program with the given operators, and all composite ones, inlined."""
    while True:
        # A decomposition table would not reach a mutating operator.
        for node in all_nodes(program.graph_module):
            if node.target in operators:
                node.target = _body(node.target) or node.target
                assert node.graph.owning_module
                node.graph.owning_module.recompile()
        composite = [each for each in used_in(program) if each._can_decompose()]
        table = torch.export.default_decompositions() if composite else {}
        program = program.run_decompositions({x: table[x] for x in composite if x in table})
        # An inlined body may call further custom operators.
        targets = {node.target for node in all_nodes(program.graph_module)}
        called = [each for each in used_in(program) if each in targets]
        if not any(x in operators or (x._can_decompose() and x not in composite) for x in called):
            return program


def _body(operator: Any) -> Callable[..., Any] | None:
    """Returns the operator's kernel for the CPU, or None if that is not written in Python."""
    if definition := _maybe_get_opdef(operator):
        functions = definition._backend_fns
        return functions.get("cpu") or functions.get(None)
    name = operator.name().replace("::", "/")
    for key in ("CPU", "CompositeExplicitAutograd"):
        if f"{name}/{key}" in torch.library._impls:  # These were registered from Python.
            kernel: Any = torch.library.get_kernel(operator, "CPU")
            keys = torch.DispatchKeySet(torch.DispatchKey.CPU)

            def call_kernel(*args: Any, **kwargs: Any) -> Any:
                return kernel.call_boxed(keys, *args, **kwargs)  # noqa: B023

            return call_kernel
    return None
