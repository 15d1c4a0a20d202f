"""Checks the guards that tracing and compilers create against the whole range of each dim.

They follow one example, record each assumption about sizes as a guard, and emit code that checks
none. torch.export tests only guards on a single dim, and rejects those that it cannot prove. Guards
are private to torch, and all use of them is here and in guard_solver.py.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_impls
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import (
    ConstraintViolationError,
    ShapeEnv,
    statically_known_true,
    sym_eq,
)
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.printers import PythonPrinter

from torch_artifacts.signature import Axis, Dim, TensorSpec
from torch_exporter.capture import cuts, guard_solver
from torch_exporter.capture.graph import dynamic_axes

_NEARBY_SIZES = 256  # How many sizes on either side to try, when looking for where a guard changes.
_SHAPE_ENV = ShapeEnv()  # Suppressing its guards suppresses those of all others.
_Patch = contextlib.AbstractContextManager[Any]


def tracing_sizes(specs: Sequence[TensorSpec], dims: Mapping[str, Dim]) -> dict[str, int]:
    """Returns the typical sizes, raised if need be: torch.export specializes on 0 and 1."""
    sizes = {name: max(dim.typical, min(2, dim.max)) for name, dim in dims.items()}
    for axis in (axis for spec in specs for axis in spec.shape if isinstance(axis, Axis)):
        while axis.length(sizes[axis.dim]) < 2 and sizes[axis.dim] < dims[axis.dim].max:
            sizes[axis.dim] += 1
    return sizes


def require_whole_range(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> None:
    """Raises RangeError unless every guard so far, even from after export, holds for all sizes.

    `specs` describe the module's last inputs. `who` names the guards' origin in the message.
    """
    for guard, axes in _guards(module, specs, dims, who):
        condition, cut = _allowing_length_one(guard.expr), None
        try:
            if (found := _counterexample(condition, axes, dims)) is None:
                continue
            verdict, holds = f"fails at {found}", _as_function(condition, axes)
            cut = cuts.find(holds, found, tracing_sizes(specs, dims), dims, _NEARBY_SIZES)
        except guard_solver.Unproven:
            verdict = "cannot be proved for so many sizes"
        spelling = {
            symbol: sympy.Symbol(f"({axis})".replace(f"({axis.dim})", axis.dim))
            for symbol, axis in axes.items()
        }
        assumption = PythonPrinter().doprint(guard.expr.xreplace(spelling))
        place = f"\n  {guard.sloc.maybe_user_loc}" if guard.sloc.maybe_user_loc else ""
        names = ", ".join(sorted({axis.dim for axis in axes.values()}))
        raise _range_error(who, names, f"{assumption}, which {verdict}{place}", cut)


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
                size = (int(length) - axis.offset) // axis.scale
                cut = cuts.Cut(axis.dim, [size, size + 1], is_specialization=True)
                raise _range_error(who, axis.dim, f"{axis} == {length}", cut)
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
        with contextlib.suppress(ConstraintViolationError, AssertionError):
            solve(**arguments)

    return mock.patch.object(_trace, "produce_guards_and_solve_constraints", check_then_solve)


def suppressed_in(owner: object, function: str) -> _Patch:
    """Suppresses the guards of a function that reads a size only to choose an implementation.

    Such a guard would narrow the dim, and later steps would rely on the narrower range.
    """
    original = getattr(owner, function)

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        with _SHAPE_ENV.suppress_guards():
            return original(*args, **kwargs)

    return mock.patch.object(owner, function, unguarded)


def suppressed_in_convolutions() -> _Patch:
    """Suppresses the guard with which ATen picks another library for batches of 16 or more."""
    return suppressed_in(torch._C, "_select_conv_backend")


def _padded(mode: Any, _operator: Any, x: torch.Tensor, padding: Any, _value: Any = 0) -> Any:
    """Returns a traced result of padding. torch's own guards on whether each amount is positive."""
    if all(isinstance(each, int) for each in padding):
        return NotImplemented
    added = [*[0] * x.dim(), *reversed(list(map(operator.add, padding[::2], padding[1::2])))]
    shape = list(map(operator.add, x.shape, added[-x.dim() :]))
    with mode:
        return torch.empty(
            shape, dtype=x.dtype, device=x.device, memory_format=suggest_memory_format(x)
        )


def _viewed(a: Any, shape: Sequence[Any], allow_copy: bool) -> Any:
    """Returns a traced view. torch's own guards on which lengths are equal, as at a 1x1 image."""
    if not any(_is_rounded(each) for each in a.shape):
        return _VIEW(a, shape, allow_copy)
    with _SHAPE_ENV.suppress_guards():
        result = _VIEW(a, shape, allow_copy)
    is_general = all(each.node.hint not in (1, None) for each in a.shape if _is_rounded(each))
    is_as_asked = statically_known_true(sym_eq(tuple(result.shape), tuple(shape)))
    return result if is_general and is_as_asked else _VIEW(a, shape, allow_copy)


def _is_rounded(length: Any) -> bool:
    return isinstance(length, torch.SymInt) and length.node.expr.has(FloorDiv)


_VIEW, torch._refs._reshape_view_helper_core_alg = (
    torch._refs._reshape_view_helper_core_alg,
    _viewed,
)
fake_impls.op_implementations_dict[torch.ops.aten.constant_pad_nd.default] = _padded
# torch sorts strides to see whether a tensor is dense, and then verifies the order that it found.
suppressed_in(torch._prims_common.K, "__lt__").__enter__()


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


def _as_function(condition: Any, axes: Mapping[sympy.Symbol, Axis]) -> Callable[[cuts.Sizes], bool]:
    holds = guard_solver.as_function(condition, axes)

    def at(sizes: cuts.Sizes) -> bool:
        with contextlib.suppress(ZeroDivisionError):
            return holds(*(axis.length(sizes[axis.dim]) for axis in axes.values()))
        return False

    return at


def _allowing_length_one(guard: Any) -> Any:
    """Relaxes a guard that only rules out a length of 1. `eager_check` runs that size instead."""
    if isinstance(guard, sympy.Rel) and isinstance(guard.lhs, Mod | PythonMod):
        return guard  # A remainder is no length.
    if isinstance(guard, sympy.Ne | sympy.Gt) and guard.rhs == 1:
        return guard.lhs >= 1
    return guard.lhs >= 1 if isinstance(guard, sympy.Ge) and guard.rhs == 2 else guard


def _range_error(who: str, dims: str, assumption: str, cut: cuts.Cut | None) -> cuts.RangeError:
    return cuts.RangeError(
        f"{who} does not allow every size of dim {dims} in `dims`. It assumes {assumption}\n"
        "Narrow or pin the dim, or change the code that depends on its size.",
        cut,
    )
