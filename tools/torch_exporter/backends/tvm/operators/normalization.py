"""Softmax and the normalization layers. Each finishes a row while that is in the cache."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torch_exporter.backends.tvm import packing
from torch_exporter.backends.tvm.codegen import functions, loops
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel
from torch_exporter.backends.tvm.codegen.loops import Row, Term
from torch_exporter.backends.tvm.codegen.method import Method
from torch_exporter.backends.tvm.codegen.sizes import Size
from torch_exporter.backends.tvm.codegen.values import Value, Yield
from torch_exporter.backends.tvm.operators.creation import filled
from torch_exporter.backends.tvm.operators.pointwise import DEAR
from torch_exporter.backends.tvm.operators.reductions import axes_of, squared_deviation
from torch_exporter.backends.tvm.operators.registry import Result, aten, lowers
from torch_exporter.backends.tvm.operators.views import reshape
from torch_exporter.backends.tvm.recipe import Step

_Finish = Callable[[Element], Element]


def _by_rows(
    method: Method, x: Value, axes: Sequence[int], study: Callable[[Row, Term], _Finish]
) -> Value:
    """`study` reads a row, and returns what to do to each of its elements."""
    x = method.cheap(x)
    order = method.order(x)

    def nest(kernel: Kernel, give: Yield) -> None:
        term = functools.partial(x.at, kernel)
        for row in loops.each_row(kernel, x.shape, order, axes, DEAR):
            finish = study(row, term)
            for index, _ in row.sweep():
                give(index, finish(term(index)))

    return method.nest(x.shape, computed_as(x.dtype), nest, order)


def _softmax(
    finisher: Callable[[Element, Element], _Finish],
) -> Callable[..., Value]:
    def lower(method: Method, out: Result, x: Value, dim: int, *_: Any) -> Value:
        def study(row: Row, term: Term) -> _Finish:
            peak = row.reduce(term, Element.maximum, x.dtype, -math.inf)
            return finisher(peak, row.sum(lambda at: functions.exp(term(at) - peak), x.dtype))

        # In memory, since a product that is computed again may be rounded differently.
        x = method.store(method.cast(x, out.dtype))
        return method.cast(_by_rows(method, x, axes_of(dim, x.rank), study), out.dtype)

    return lower


def _probabilities(peak: Element, total: Element) -> _Finish:
    share = 1 / total
    return lambda x: functions.exp(x - peak) * share


def _safe_probabilities(peak: Element, total: Element) -> _Finish:
    finish = _probabilities(peak, total)
    return lambda x: peak.equals(-math.inf).pick(0, finish(x))


def _log_probabilities(peak: Element, total: Element) -> _Finish:
    logarithm = total.libm("log")
    return lambda x: x - peak - logarithm


lowers(aten._softmax.default)(_softmax(_probabilities))
safe_softmax = lowers(aten._safe_softmax.default)(_softmax(_safe_probabilities))
lowers(aten._log_softmax.default)(_softmax(_log_probabilities))


def _standardized(method: Method, x: Value, axes: Sequence[int], eps: float) -> Value:
    def study(row: Row, term: Term) -> _Finish:
        mean = row.mean(term, x.dtype)
        scale = 1 / (row.mean(squared_deviation(term, mean), x.dtype) + eps).intrinsic("sqrt")
        return lambda each: (each - mean) * scale

    return _by_rows(method, x, axes, study)


def _affine(method: Method, x: Value, scale: Value | None, shift: Value | None) -> Value:
    operands = [x, scale or 1, shift or 0]
    return method.map(Element.times_plus, operands, computed_as(x.dtype))


@lowers(aten.layer_norm.default)
def _layer_norm(
    method: Method,
    out: Result,
    x: Value,
    shape: Sequence[Size],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Value:
    standard = _standardized(method, x, range(x.rank - len(shape), x.rank), eps)
    return method.cast(_affine(method, standard, weight, bias), out.dtype)


@lowers(aten.group_norm.default)
def _group_norm(
    method: Method,
    out: Result,
    x: Value,
    groups: int,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Value:
    batch, channels, *sides = x.shape
    grouped = reshape(method, x, [batch, groups, channels // groups, *sides])
    standard = _standardized(method, grouped, range(2, grouped.rank), eps)
    weight, bias = (
        each and reshape(method, each, [groups, channels // groups, *[1] * len(sides)])
        for each in (weight, bias)
    )
    result = method.cast(_affine(method, standard, weight, bias), out.dtype)
    return reshape(method, method.store(result), x.shape)


@lowers(aten._native_batch_norm_legit_no_training.default, pointwise=True)
def _batch_norm(method: Method, out: Result, x: Value, *arguments: Any) -> Any:
    weight, bias, mean, variance, _momentum, eps = arguments
    exact = computed_as(out.dtype)

    statistics = [weight, bias, mean, variance]
    if all(each is None or each.step is not None for each in statistics):
        steps = [each and Step(each.step) for each in statistics]
        both = method.weight(method.recipe.apply(packing.batch_norm_factors, *steps, eps, exact))
        scale, shift = both.select(0, 0), both.select(0, 1)
    else:
        scale = method.map(
            lambda by, v: by / (v + eps).intrinsic("sqrt"), [weight or 1, variance], exact
        )
        shift = method.map(lambda to, m, by: to - m * by, [bias or 0, mean, scale], exact)
    per_channel = [x.shape[1], *[1] * (x.rank - 2)]
    scale, shift = (reshape(method, method.cheap(each), per_channel) for each in (scale, shift))
    nothing = filled(method, Result((0,), out.dtype), 0)
    return method.cast(_affine(method, x, scale, shift), out.dtype), nothing, nothing
