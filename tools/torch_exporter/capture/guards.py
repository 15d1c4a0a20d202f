"""Checks the guards that tracing and compilers create against the whole range of each dim.

They follow one example, record each assumption about sizes as a guard, and emit code that checks
none. torch.export tests only guards on a single dim, and rejects those that it cannot prove. Guards
are private to torch, and all use of them is here and in guard_solver.py.
"""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from torch_artifacts.signature import Axis, Dim, TensorSpec
from torch_exporter.capture import guard_solver
from torch_exporter.capture.graph import dynamic_axes
from torch_exporter.errors import ExportError

_Patch = contextlib.AbstractContextManager[Any]


def require_whole_range(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> None:
    """Raises ExportError unless every guard so far, even from after export, holds for all sizes.

    `specs` describe the module's last inputs. `who` names the guards' origin in the message.
    """
    for guard, axes in _guards(module, specs, dims, who):
        try:
            found = _counterexample(_allowing_length_one(guard.expr), axes, dims)
            if found is None:
                continue
            verdict = f"fails at {found}"
        except guard_solver.Unproven:
            verdict = "cannot be proved for so many sizes"
        spelling = {
            symbol: sympy.Symbol(f"({axis})".replace(f"({axis.dim})", axis.dim))
            for symbol, axis in axes.items()
        }
        assumption = PythonPrinter().doprint(guard.expr.xreplace(spelling))
        place = f"\n  {guard.sloc.maybe_user_loc}" if guard.sloc.maybe_user_loc else ""
        names = ", ".join(sorted({axis.dim for axis in axes.values()}))
        raise _range_error(who, names, f"{assumption}, which {verdict}{place}")


def sizes_with_length_one(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim]
) -> Iterator[dict[str, int]]:
    """Yields sizes at which a length is 1 though a guard says otherwise, for the caller to test."""
    for guard, axes in _guards(module, specs, dims, "the model's code"):
        if _allowing_length_one(guard.expr) != guard.expr:
            with contextlib.suppress(guard_solver.Unproven):
                yield from filter(None, [_counterexample(guard.expr, axes, dims)])


def _guards(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> Iterator[tuple[Any, dict[sympy.Symbol, Axis]]]:
    """Yields each guard on the inputs' sizes, with the axis that each of its symbols stands for."""
    axes: dict[sympy.Symbol, Axis] = {}
    shape_env: Any = None
    for axis, length in dynamic_axes(module.graph, specs):
        if dims[axis.dim].min < dims[axis.dim].max:
            if not isinstance(length, torch.SymInt) or not length.node.expr.free_symbols:
                raise _range_error(who, axis.dim, f"{axis} == {length}")
            shape_env = length.node.shape_env
            axes[length.node._expr] = axis
    for guard in shape_env.guards if shape_env else ():
        # Other guards are data-dependent, and are checked at run time.
        if guard.expr.free_symbols <= axes.keys():
            yield guard, {each: axes[each] for each in sorted(guard.expr.free_symbols, key=str)}


def checked_during_export(specs: Sequence[TensorSpec], dims: Mapping[str, Dim]) -> _Patch:
    """Replaces torch.export's own check of the guards with `require_whole_range`."""
    solve: Any = _trace.produce_guards_and_solve_constraints

    def check_then_solve(**arguments: Any) -> None:
        require_whole_range(arguments["gm"], specs, dims, "the model's code")
        with contextlib.suppress(ConstraintViolationError):
            solve(**arguments)

    return mock.patch.object(_trace, "produce_guards_and_solve_constraints", check_then_solve)


def suppressed_in(owner: object, function: str) -> _Patch:
    """Suppresses the guards of a function that reads a size only to choose an implementation.

    Such a guard would narrow the dim, and later steps would rely on the narrower range.
    """
    original = getattr(owner, function)

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        with ShapeEnv().suppress_guards():
            return original(*args, **kwargs)

    return mock.patch.object(owner, function, unguarded)


def suppressed_in_convolutions() -> _Patch:
    """Suppresses the guard with which ATen picks another library for batches of 16 or more."""
    return suppressed_in(torch._C, "_select_conv_backend")


def _counterexample(
    condition: Any, axes: Mapping[sympy.Symbol, Axis], dims: Mapping[str, Dim]
) -> dict[str, int] | None:
    """Returns a size for each dim at which the condition is false, or None."""
    names = sorted({axis.dim for axis in axes.values()})
    sizes = {x: sympy.Symbol(f"d{n}", integer=True, positive=True) for n, x in enumerate(names)}
    ranges = {sizes[name]: range(dims[name].min, dims[name].max + 1) for name in names}
    for axis in axes.values():
        # Guards do not cover a length of 1, so `eager_check` runs that size instead.
        whole, least = ranges[sizes[axis.dim]], math.ceil((2 - axis.offset) / axis.scale)
        ranges[sizes[axis.dim]] = range(max(whole.start, least), whole.stop)
    lengths = {symbol: axis.length(sizes[axis.dim]) for symbol, axis in axes.items()}
    found = guard_solver.counterexample(condition.xreplace(lengths), ranges)
    return None if found is None else {name: found[sizes[name]] for name in names}


def _allowing_length_one(guard: Any) -> Any:
    """Relaxes a guard that only rules out a length of 1. `eager_check` runs that size instead."""
    if isinstance(guard, sympy.Ne | sympy.Gt) and guard.rhs == 1:
        return guard.lhs >= 1
    return guard.lhs >= 1 if isinstance(guard, sympy.Ge) and guard.rhs == 2 else guard


def _range_error(who: str, dims: str, assumption: str) -> ExportError:
    return ExportError(
        f"{who} does not allow every size of dim {dims} in `dims`. It assumes {assumption}\n"
        "Narrow or pin the dim, or change the code that depends on its size."
    )
