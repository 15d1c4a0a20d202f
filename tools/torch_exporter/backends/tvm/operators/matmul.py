"""Matrix products, in all of ATen's spellings."""

import functools
from collections.abc import Sequence
from typing import Any

from torch_exporter.backends.tvm.codegen import gpu_tiles, int8, loops, tiles
from torch_exporter.backends.tvm.codegen.elements import Element, computed_as
from torch_exporter.backends.tvm.codegen.kernel import Kernel
from torch_exporter.backends.tvm.codegen.method import Method, broadcast_shape
from torch_exporter.backends.tvm.codegen.sizes import Index, Size, is_fixed, product
from torch_exporter.backends.tvm.codegen.values import Value, Yield
from torch_exporter.backends.tvm.operators.creation import filled
from torch_exporter.backends.tvm.operators.reductions import reduced
from torch_exporter.backends.tvm.operators.registry import Result, aten, lowers

_NARROW = 4  # With fewer columns, vectors would be mostly padding.
_SHALLOW = 8  # So few terms are written out.


def product_of(method: Method, out: Result, left: Value, right: Value) -> Value:
    """As torch.matmul, but not yet rounded to a half type."""
    exact = computed_as(out.dtype)
    if left.shape[-1] == 0 or product(out.shape) == 0:
        return filled(method, Result(out.shape, exact), 0)
    dropped = [axis for axis, x in ((-2, left), (-1, right)) if x.rank == 1]
    left = left.unsqueeze(0) if left.rank == 1 else left
    right = right.unsqueeze(1) if right.rank == 1 else right
    batch = broadcast_shape([left.shape[:-2], right.shape[:-2]])
    shape = [*batch, left.shape[-2], right.shape[-1]]
    if is_fixed(shape[-1]) and shape[-1] < _NARROW:
        whole = _narrow(method, Result(tuple(shape), exact), left, right)
    else:
        whole = _tiled(method, Result(tuple(shape), exact), left, right)
    for axis in dropped:
        whole = method.readable(whole)
        whole = whole.select(whole.rank + axis, 0)
    return whole


def _tiled(method: Method, out: Result, left: Value, right: Value) -> Value:
    machine, (*batch, rows, columns) = method.scheduler.machine, out.shape
    # With one matrix on the right, the left's batch is just more rows.
    batch_axes = len(batch) if right.rank > 2 else 0
    while right.rank < batch_axes + 2:
        right = right.unsqueeze(0)
    whole, right = [*batch, rows, left.shape[-1]], method.as_stored(right)
    if method.on_gpu:
        nest = gpu_tiles.product_nest(method, method.cheap(left).expand(whole), right, batch_axes)
        return method.nest(out.shape, out.dtype, nest)
    default = tiles.default_schedule(machine, method.ranges.typical(columns))
    if left.shape == tuple(whole) and int8.suits(method, right, left.shape[-1]):
        schedule = method.scheduler.choose(tiles.choices(machine), default | int8.SCHEDULE)
        rounded = int8.rounded(method, left, left.rank - 1)
        nest = int8.product_nest(method, rounded, right, batch_axes, schedule)
        return method.nest(out.shape, out.dtype, nest)
    tiling = tiles.Tiling.of(method.scheduler.choose(tiles.choices(machine), default), machine)
    left = method.store(method.cast(left, out.dtype)).expand(whole)
    return method.nest(
        out.shape, out.dtype, tiles.product_nest(method, left, right, batch_axes, tiling)
    )


def _narrow(method: Method, out: Result, left: Value, right: Value) -> Value:
    depth = left.shape[-1]
    # Both are (batch..., row, column, term).
    shape: Sequence[Size] = [*out.shape, depth]
    left, right = method.cheap(left), method.store(right)
    left = left.unsqueeze(left.rank - 1).expand(shape)
    swapped = right.permute([*range(right.rank - 2), right.rank - 1, right.rank - 2])
    right = swapped.unsqueeze(right.rank - 2).expand(shape)

    def term(kernel: Kernel, index: Index) -> Element:
        return left.at(kernel, index) * right.at(kernel, index)

    if not is_fixed(depth) or depth > _SHALLOW:
        terms = method.formula(shape, out.dtype, term)
        return reduced(
            method, out, terms, [len(out.shape)], lambda _, row, at: row.sum(at, out.dtype)
        )

    knobs = method.scheduler.choose(
        {"vectors": (1, 2, 4), "halves": (0, 1)}, {"vectors": 1, "halves": 0}
    )
    order = [*range(len(out.shape) - 2), len(out.shape) - 1, len(out.shape) - 2]

    def nest(kernel: Kernel, give: Yield) -> None:
        lanes = kernel.lanes * knobs["vectors"] >> knobs["halves"]
        for index, _ in loops.each_vector(kernel, out.shape, order, 4 * depth, lanes):
            terms = [term(kernel, [*index, each]) for each in range(depth)]
            give(index, functools.reduce(Element.__add__, terms))

    return method.nest(out.shape, out.dtype, nest)


@lowers(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
def _matmul(method: Method, out: Result, left: Value, right: Value) -> Value:
    return method.cast(product_of(method, out, left, right), out.dtype)


@lowers(aten.addmm.default, aten.baddbmm.default)
def _add_product(
    method: Method,
    out: Result,
    bias: Value,
    left: Value,
    right: Value,
    beta: Any = 1,
    alpha: Any = 1,
) -> Value:
    operands = [product_of(method, out, left, right), alpha, bias if beta != 0 else 0, beta]
    return method.map(lambda x, a, y, b: x * a + y * b, operands, out.dtype)


@lowers(aten.linear.default)
def _linear(
    method: Method, out: Result, x: Value, weight: Value, bias: Value | None = None
) -> Value:
    axes = list(reversed(range(weight.rank)))
    is_weight = weight.step is not None
    right = (
        method.prepared(aten.permute.default, weight, axes) if is_weight else weight.permute(axes)
    )
    result = product_of(method, out, x, right)
    return (
        method.map(Element.__add__, [result, bias], out.dtype)
        if bias
        else method.cast(result, out.dtype)
    )
