"""Checks what tracing and compilers assume about sizes against the whole range of each dim.

They follow one example, note each assumption as a guard, and emit code that checks none of them.
torch.export tests only guards on a single dim, and refuses those that it cannot prove. Guards are
private to torch, and all use of them is here.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import _trace
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ConstraintViolationError, ShapeEnv
from torch.utils._sympy.printers import PythonPrinter

from torch_artifacts.signature import Axis, Dim, TensorSpec
from torch_exporter.errors import ExportError

_MOST_POINTS = 2**16  # For one guard. Larger ranges are sampled.


def require_whole_range(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> None:
    """`module` takes tensors of `specs` last. Guards that came after its export count too."""
    placeholders = module.graph.find_nodes(op="placeholder")
    values = [node.meta["val"] for node in placeholders[len(placeholders) - len(specs) :]]
    axes: dict[sympy.Symbol, Axis] = {}
    environment: Any = None
    for spec, value in zip(specs, values, strict=True):
        for axis, length in zip(spec.shape, value.shape, strict=True):
            if isinstance(axis, Axis) and dims[axis.dim].min < dims[axis.dim].max:
                if not isinstance(length, torch.SymInt):
                    raise _refusal(who, axis.dim, f"{axis} == {length}")
                environment = length.node.shape_env
                axes[length.node._expr] = axis
    for guard in environment.guards if environment else ():
        # The others depend on a tensor's values, and are checked at run time.
        if guard.expr.free_symbols <= axes.keys():
            _check(guard, axes, dims, who)


@contextlib.contextmanager
def judged_here(specs: Sequence[TensorSpec], dims: Mapping[str, Dim]) -> Iterator[None]:
    """Puts our check in the place of torch.export's own."""
    solve: Any = _trace.produce_guards_and_solve_constraints

    def check_then_solve(**arguments: Any) -> None:
        require_whole_range(arguments["gm"], specs, dims, "the model's code")
        with contextlib.suppress(ConstraintViolationError):
            solve(**arguments)

    with mock.patch.object(_trace, "produce_guards_and_solve_constraints", check_then_solve):
        yield


@contextlib.contextmanager
def not_from(owner: object, function: str) -> Iterator[None]:
    """For a function that asks about a size only to choose among ways that suit any size.

    Its guard would narrow the dim, and later steps would rely on the narrower range.
    """
    original = getattr(owner, function)

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        with ShapeEnv().suppress_guards():
            return original(*args, **kwargs)

    with mock.patch.object(owner, function, unguarded):
        yield


def not_from_convolutions() -> contextlib.AbstractContextManager[None]:
    """ATen picks another library for batches from 16."""
    return not_from(torch._C, "_select_conv_backend")


def _check(
    guard: Any, axes: Mapping[sympy.Symbol, Axis], dims: Mapping[str, Dim], who: str
) -> None:
    used = sorted(guard.expr.free_symbols, key=str)
    names = sorted({axes[symbol].dim for symbol in used})
    text = PythonPrinter().doprint(_excusing_length_one(guard.expr))
    holds = eval(f"lambda {', '.join(map(str, used))}: {text}", dict(SYMPY_INTERP))
    most = int(_MOST_POINTS ** (1 / max(len(names), 1)))
    for point in itertools.product(*(_sizes(dims[name], most) for name in names)):
        sizes = dict(zip(names, point, strict=True))
        lengths = [axes[symbol].length(sizes[axes[symbol].dim]) for symbol in used]
        if min(lengths, default=2) > 1 and not holds(*lengths):
            spelling = {
                each: sympy.Symbol(f"({axes[each]})".replace(f"({axes[each].dim})", axes[each].dim))
                for each in used
            }
            assumption = PythonPrinter().doprint(guard.expr.xreplace(spelling))
            place = guard.sloc.maybe_user_loc
            raise _refusal(
                who,
                ", ".join(names),
                f"{assumption}, which fails at {sizes}" + (f"\n  {place}" if place else ""),
            )


def _excusing_length_one(guard: Any) -> Any:
    """Tracing takes it that no length is 1, mostly to tell layouts apart. Cases check that size."""
    if isinstance(guard, sympy.Ne | sympy.Gt) and guard.rhs == 1:
        return guard.lhs >= 1
    return guard.lhs >= 1 if isinstance(guard, sympy.Ge) and guard.rhs == 2 else guard


def _sizes(dim: Dim, most: int) -> Sequence[int]:
    every = range(dim.min, dim.max + 1)
    if len(every) <= most:
        return every
    part = max(most // 4, 1)
    around_typical = range(dim.typical, min(dim.typical + part, dim.max))
    return sorted(
        {
            *every[:part],
            *every[-part:],
            *around_typical,
            *every[:: math.ceil(len(every) / part) | 1],
        }
    )


def _refusal(who: str, dims: str, assumption: str) -> ExportError:
    return ExportError(
        f"{who} does not allow every size of dim {dims} in `dims`. It assumes {assumption}\n"
        "Narrow or pin the dim, or change the code that depends on its size."
    )
