"""Patches Inductor's private API where dynamic sizes make it wrong, slow, or assume too much."""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import sympy
import torch
from torch._inductor import ir, lowering, sizevars
from torch._inductor.virtualized import V
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv, Max, Min
from torch.utils._sympy.symbol import SymT, symbol_is_type

from torch_exporter.capture.bounds import with_symbols_at

_ANY_SIZE = 256  # It stands in for a symbolic size, and is larger than any filter.


@contextlib.contextmanager
def applied() -> Iterator[None]:
    pooled_length = functools.partial(_pooled_length, lowering.pooling_size)
    convolution = {torch.ops.aten.convolution.default: _convolved}
    # `sizevars` calls `simplify` only to find strides. Other callers need it to cancel fractions.
    sympy_for_strides = types.SimpleNamespace(**vars(sympy) | {"simplify": _simplify_around_sizes})
    with (
        mock.patch.dict(fake_impls.op_implementations_dict, convolution),
        mock.patch.object(lowering, "pooling_size", pooled_length),
        mock.patch.object(sizevars, "sympy", sympy_for_strides),
        _comparing_strides_without_guards(),
    ):
        yield


def _convolved(mode: Any, operator: Any, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Returns a traced convolution in the layout that the kernel gives.

    If a size depends on values, torch predicts a contiguous result even for channels_last operands.
    """
    result: Any = fake_impls.conv(mode, operator, x, *args, **kwargs)
    if not free_unbacked_symbols(x.shape):
        return result

    shape, strides = (
        [with_symbols_at(n, _ANY_SIZE) for n in each] for each in (x.shape, x.stride())
    )
    with mode:
        example = x.new_empty_strided(shape, strides)
    order: Any = fake_impls.conv(mode, operator, example, *args, **kwargs)
    with mode:
        return torch.empty_permuted(
            result.shape, order.dim_order(), dtype=result.dtype, device=result.device
        )


def _pooled_length(original: Any, length: Any, axis: int, *window: Any, **options: Any) -> Any:
    """Keeps `ceil_mode` on a dynamic axis, where Inductor would guard on whether it matters."""
    taps, stride, padding, ceil_mode = window
    always_starts_inside = taps[axis] - padding[axis] >= stride[axis]
    if not (ceil_mode and always_starts_inside and sympy.sympify(length).free_symbols):
        return original(length, axis, *window, **options)
    return original(length + stride[axis] - 1, axis, *window[:3], False, **options)[0], True


def _comparing_strides_without_guards() -> contextlib.AbstractContextManager[Any]:
    """Takes the order of strides from the example. It still holds if an axis shrinks to 1."""
    is_ordered = ir.Layout.is_stride_ordered

    def compare(layout: Any, order: Any) -> bool:
        sizes = V.graph.sizevars
        lengths = [each for each in layout.size if not sympy.sympify(each).is_Integer]
        if free_unbacked_symbols(lengths) or 1 in sizes.guarding_hints_or_throw(lengths):
            return is_ordered(layout, order)
        with sizes.shape_env.suppress_guards():
            return is_ordered(layout, order)

    return mock.patch.object(ir.Layout, "is_stride_ordered", compare)


def _simplify_around_sizes(index: Any) -> Any:
    """Simplifies an index, but not the sizes in it. Those of a deep CNN would take minutes."""
    sizes = {
        each: sympy.Symbol(f"size{number}", integer=True)
        for number, each in enumerate(sympy.ordered(index.atoms(FloorDiv, Max, Min)))
        if all(symbol_is_type(x, SymT.SIZE) for x in each.free_symbols)
    }
    if not sizes:
        return sympy.simplify(index)
    return sympy.expand(index.xreplace(sizes)).xreplace({y: x for x, y in sizes.items()})
