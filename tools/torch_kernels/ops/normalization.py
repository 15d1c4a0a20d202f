"""Softmax and the normalization layers. Each finishes a row while it is in the cache."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch_kernels import packing
from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Emit, Expr, Kernel, Method, Result, Size, Value
from torch_kernels.ir.method import EXPENSIVE
from torch_kernels.ir.rows import Row, Term
from torch_kernels.ir.vector_math import exp
from torch_kernels.ops.creation import full
from torch_kernels.ops.reductions import axes_of, squared_deviation
from torch_kernels.ops.registry import aten, lowers
from torch_kernels.ops.views import reshape

_Finish = Callable[[Expr], Expr]  # Maps one element of a row to its result.


def _normalize_rows(
    method: Method, x: Value, axes: Sequence[int], prepare: Callable[[Row, Term], _Finish]
) -> Value:
    """Maps each row. `prepare` reduces a row, and returns the function for its elements."""
    x = method.reusable(x)
    order = method.order(x)

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        term = partial(x.load, kernel)
        for row in method.target.each_row(kernel, x, order, axes, EXPENSIVE):
            finish = prepare(row, term)
            for index, _ in row.indices():
                emit(index, finish(term(index)))

    return method.loop_nest(x.shape, compute_dtype(x.dtype), loop_nest, order)


def _softmax(
    finisher: Callable[[Expr, Expr], _Finish],
    method: Method,
    out: Result,
    x: Value,
    dim: int,
    *_: Any,
) -> Value:
    def prepare(row: Row, term: Term) -> _Finish:
        maximum = row.reduce(term, Expr.maximum, x.dtype, -math.inf)
        return finisher(maximum, row.sum(lambda at: exp(term(at) - maximum), x.dtype))

    # The input is stored, since recomputing it might round it differently.
    x = method.materialize(method.cast(x, out.dtype))
    return method.cast(_normalize_rows(method, x, axes_of(dim, x.rank), prepare), out.dtype)


def _probabilities(maximum: Expr, total: Expr) -> _Finish:
    share = 1 / total
    return lambda x: exp(x - maximum) * share


def _safe_probabilities(maximum: Expr, total: Expr) -> _Finish:
    finish = _probabilities(maximum, total)
    return lambda x: maximum.equals(-math.inf).select(0, finish(x))


def _log_probabilities(maximum: Expr, total: Expr) -> _Finish:
    logarithm = total.libm("log")
    return lambda x: x - maximum - logarithm


lowers(aten._softmax.default)(partial(_softmax, _probabilities))
safe_softmax = lowers(aten._safe_softmax.default)(partial(_softmax, _safe_probabilities))
lowers(aten._log_softmax.default)(partial(_softmax, _log_probabilities))


def _standardized(method: Method, x: Value, axes: Sequence[int], eps: float) -> Value:
    def prepare(row: Row, term: Term) -> _Finish:
        mean = row.mean(term, x.dtype)
        scale = 1 / (row.mean(squared_deviation(term, mean), x.dtype) + eps).intrinsic("sqrt")
        return lambda each: (each - mean) * scale

    return _normalize_rows(method, x, axes, prepare)


def _affine(method: Method, x: Value, scale: Value | None, shift: Value | None) -> Value:
    return method.map(Expr.mul_add, [x, scale or 1, shift or 0], compute_dtype(x.dtype))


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
    return reshape(method, method.materialize(result), x.shape)


@lowers(aten._native_batch_norm_legit_no_training.default, pointwise=True)
def _batch_norm(method: Method, out: Result, x: Value, *arguments: Any) -> Any:
    weight, bias, mean, variance, _momentum, eps = arguments
    dtype = compute_dtype(out.dtype)
    statistics = [weight, bias, mean, variance]
    if all(each is None or each.is_weight for each in statistics):
        both = method.precompute(packing.batch_norm_factors, *statistics, eps, dtype)
        scale, shift = both.select(0, 0), both.select(0, 1)
    else:
        scale = method.map(
            lambda by, v: by / (v + eps).intrinsic("sqrt"), [weight or 1, variance], dtype
        )
        shift = method.map(lambda to, m, by: to - m * by, [bias or 0, mean, scale], dtype)
    per_channel = [x.shape[1], *[1] * (x.rank - 2)]
    scale, shift = (reshape(method, method.reusable(each), per_channel) for each in (scale, shift))
    nothing = full(method, Result((0,), out.dtype), 0)
    return method.cast(_affine(method, x, scale, shift), out.dtype), nothing, nothing
