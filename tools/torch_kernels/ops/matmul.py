"""Matrix multiplication, in all of ATen's forms."""

import functools
from collections.abc import Sequence
from typing import Any

from torch_kernels.dtypes import compute_dtype
from torch_kernels.ir import Emit, Expr, Index, Kernel, Method, Result, Size, Value
from torch_kernels.ir.sizes import broadcast_shape, is_static, prod
from torch_kernels.ops.creation import full
from torch_kernels.ops.reductions import reduce_axes
from torch_kernels.ops.registry import aten, lowers
from torch_kernels.quant.policy import in_precision

_FEWEST_TILED_COLUMNS = 4  # With fewer columns, vectors would be mostly padding.
_MOST_UNROLLED_TERMS = 8  # A dot product up to this length is unrolled.


def matmul(method: Method, out: Result, left: Value, right: Value) -> Value:
    """Returns torch.matmul's result, not yet rounded to a half type."""
    dtype = compute_dtype(out.dtype)
    if left.shape[-1] == 0 or prod(out.shape) == 0:
        return full(method, Result(out.shape, dtype), 0)
    dropped = [axis for axis, x in ((-2, left), (-1, right)) if x.rank == 1]
    left = left.unsqueeze(0) if left.rank == 1 else left
    right = right.unsqueeze(1) if right.rank == 1 else right
    batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
    shape = [*batch, left.shape[-2], right.shape[-1]]
    multiply = _skinny if is_static(shape[-1]) and shape[-1] < _FEWEST_TILED_COLUMNS else _tiled
    whole = multiply(method, Result(tuple(shape), dtype), left, right)
    for axis in dropped:
        whole = method.readable(whole)
        whole = whole.select(whole.rank + axis, 0)
    return whole


def _tiled(method: Method, out: Result, left: Value, right: Value) -> Value:
    # With one matrix on the right, the left's batch is just more rows.
    while 2 < right.rank < len(out.shape):
        right = right.unsqueeze(0)
    loops = method.target.matmul(method, out, left, in_precision(method, right))
    return method.loop_nest(out.shape, out.dtype, loops)


def _skinny(method: Method, out: Result, left: Value, right: Value) -> Value:
    """Multiplies by a matrix of so few columns that each result is its own dot product."""
    depth = left.shape[-1]
    # Both are (batch..., row, column, term).
    shape: Sequence[Size] = [*out.shape, depth]
    left, right = method.reusable(left), method.materialize(right)
    left = left.unsqueeze(left.rank - 1).expand(shape)
    right = right.transposed().unsqueeze(right.rank - 2).expand(shape)

    def term(kernel: Kernel, index: Index) -> Expr:
        return left.load(kernel, index) * right.load(kernel, index)

    if not is_static(depth) or depth > _MOST_UNROLLED_TERMS:
        terms = method.compute(shape, out.dtype, term)
        return reduce_axes(
            method, out, terms, [len(out.shape)], lambda _, row, at: row.sum(at, out.dtype)
        )

    knobs = method.scheduler.choose(
        {"vectors": (1, 2, 4), "halves": (0, 1)}, {"vectors": 1, "halves": 0}
    )
    order = [*range(len(out.shape) - 2), len(out.shape) - 1, len(out.shape) - 2]

    def loop_nest(kernel: Kernel, emit: Emit) -> None:
        lanes = kernel.lanes * knobs["vectors"] >> knobs["halves"]
        for index, _ in kernel.each_vector(out.shape, order, 4 * depth, lanes):
            terms = [term(kernel, [*index, each]) for each in range(depth)]
            emit(index, functools.reduce(Expr.__add__, terms))

    return method.loop_nest(out.shape, out.dtype, loop_nest)


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(method: Method, out: Result, left: Value, right: Value) -> Value:
    return method.cast(matmul(method, out, left, right), out.dtype)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _addmm(
    method: Method,
    out: Result,
    bias: Value,
    left: Value,
    right: Value,
    beta: Any = 1,
    alpha: Any = 1,
) -> Value:
    operands = [matmul(method, out, left, right), alpha, bias if beta != 0 else 0, beta]
    return method.map(lambda x, a, y, b: x * a + y * b, operands, out.dtype)


@lowers(aten.linear.default)
def _linear(
    method: Method, out: Result, x: Value, weight: Value, bias: Value | None = None
) -> Value:
    axes = list(reversed(range(weight.rank)))
    if weight.is_weight:
        result = matmul(method, out, x, method.precompute(aten.permute.default, weight, axes))
    else:
        result = matmul(method, out, x, weight.permute(axes))
    if bias:
        return method.map(Expr.__add__, [result, bias], out.dtype)
    return method.cast(result, out.dtype)
