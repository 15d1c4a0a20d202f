"""Checks what tracing and compilers assume about sizes against the whole range of each dim.

They follow one example, note each assumption as a guard, and emit code that checks none of them.
torch.export tests only guards on a single dim, and refuses those that it cannot prove. Guards are
private to torch, and all use of them is here and in proofs.py.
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
from torch_exporter.capture import proofs
from torch_exporter.errors import ExportError


def require_whole_range(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> None:
    """`module` takes tensors of `specs` last. Guards that came after its export count too."""
    for guard, axes in _guards(module, specs, dims, who):
        _check(guard, axes, dims, who)


def sizes_with_length_one(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim]
) -> Iterator[dict[str, int]]:
    """Yields sizes at which a length is 1, though tracing assumed otherwise. They must be run."""
    for guard, axes in _guards(module, specs, dims, "the model's code"):
        if _excusing_length_one(guard.expr) != guard.expr:
            with contextlib.suppress(proofs.Unproven):
                yield from filter(None, [_counterexample(guard.expr, axes, dims)])


def _guards(
    module: torch.fx.GraphModule, specs: Sequence[TensorSpec], dims: Mapping[str, Dim], who: str
) -> Iterator[tuple[Any, dict[sympy.Symbol, Axis]]]:
    """Yields each guard on the inputs' sizes, with the axis that each of its symbols stands for."""
    placeholders = module.graph.find_nodes(op="placeholder")
    values = [node.meta["val"] for node in placeholders[len(placeholders) - len(specs) :]]
    axes: dict[sympy.Symbol, Axis] = {}
    environment: Any = None
    for spec, value in zip(specs, values, strict=True):
        for axis, length in zip(spec.shape, value.shape, strict=True):
            if isinstance(axis, Axis) and dims[axis.dim].min < dims[axis.dim].max:
                if not isinstance(length, torch.SymInt) or not length.node.expr.free_symbols:
                    raise _refusal(who, axis.dim, f"{axis} == {length}")
                environment = length.node.shape_env
                axes[length.node._expr] = axis
    for guard in environment.guards if environment else ():
        # The others depend on a tensor's values, and are checked at run time.
        if guard.expr.free_symbols <= axes.keys():
            yield guard, {each: axes[each] for each in sorted(guard.expr.free_symbols, key=str)}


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


def _counterexample(
    condition: Any, axes: Mapping[sympy.Symbol, Axis], dims: Mapping[str, Dim]
) -> dict[str, int] | None:
    names = sorted({axis.dim for axis in axes.values()})
    sizes = {x: sympy.Symbol(f"d{n}", integer=True, positive=True) for n, x in enumerate(names)}
    ranges = {sizes[name]: range(dims[name].min, dims[name].max + 1) for name in names}
    for axis in axes.values():
        # Tracing says nothing of a length of 1. Capture runs that size instead.
        whole, least = ranges[sizes[axis.dim]], math.ceil((2 - axis.offset) / axis.scale)
        ranges[sizes[axis.dim]] = range(max(whole.start, least), whole.stop)
    lengths = {symbol: axis.length(sizes[axis.dim]) for symbol, axis in axes.items()}
    found = proofs.counterexample(condition.xreplace(lengths), ranges)
    return None if found is None else {name: found[sizes[name]] for name in names}


def _check(
    guard: Any, axes: Mapping[sympy.Symbol, Axis], dims: Mapping[str, Dim], who: str
) -> None:
    try:
        found = _counterexample(_excusing_length_one(guard.expr), axes, dims)
        if found is None:
            return
        verdict = f"fails at {found}"
    except proofs.Unproven:
        verdict = "cannot be proved for so many sizes"
    spelling = {
        symbol: sympy.Symbol(f"({axis})".replace(f"({axis.dim})", axis.dim))
        for symbol, axis in axes.items()
    }
    assumption = PythonPrinter().doprint(guard.expr.xreplace(spelling))
    place = f"\n  {guard.sloc.maybe_user_loc}" if guard.sloc.maybe_user_loc else ""
    names = ", ".join(sorted({axis.dim for axis in axes.values()}))
    raise _refusal(who, names, f"{assumption}, which {verdict}{place}")


def _excusing_length_one(guard: Any) -> Any:
    """Tracing takes it that no length is 1, mostly to tell layouts apart. Cases check that size."""
    if isinstance(guard, sympy.Ne | sympy.Gt) and guard.rhs == 1:
        return guard.lhs >= 1
    return guard.lhs >= 1 if isinstance(guard, sympy.Ge) and guard.rhs == 2 else guard


def _refusal(who: str, dims: str, assumption: str) -> ExportError:
    return ExportError(
        f"{who} does not allow every size of dim {dims} in `dims`. It assumes {assumption}\n"
        "Narrow or pin the dim, or change the code that depends on its size."
    )
