"""Decompositions for the operators that ExecuTorch's kernels lack, miscompute or reject.

Unlike `rewrites`, these also reach the operators that others decompose into. Each may call the
operator that it replaces, and returns NotImplemented to keep it unchanged.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from executorch.exir.tracer import _default_decomposition_table  # It has no public name.
from torch._decomp import decomposition_table
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_exporter.backends.executorch import kernels
from torch_exporter.capture.graph import all_nodes
from torch_exporter.lowering import complex_numbers, decompositions
from torch_exporter.lowering.decompositions import volumes
from torch_exporter.lowering.decompositions.registry import decomposes

aten, prims = torch.ops.aten, torch.ops.prims
_SAME_IN_ATEN = (
    "abs add div eq exp ge gt le log log1p lt maximum minimum mul ne neg pow sqrt sub where"
)
_TABLE: dict[Any, Callable[..., Any]] = {}
_replaces = functools.partial(decomposes, table=_TABLE)
_HAS_KERNEL = (aten._cdist_forward.default, aten._pdist_forward.default)
# Each takes a function that adds a node, and the operands.
_ON_NUMBERS: dict[Any, Callable[..., Any]] = {
    math.floor: lambda add, x: add(operator.neg, add(math.ceil, add(operator.neg, x))),
    operator.and_: lambda add, x, y: (
        add(torch.sym_ite, x, y, x) if isinstance(x.meta["val"], torch.SymBool) else None
    ),
    operator.or_: lambda add, x, y: (
        add(torch.sym_ite, x, x, y) if isinstance(x.meta["val"], torch.SymBool) else None
    ),
    operator.ne: lambda add, x, y: add(torch.sym_not, add(operator.eq, x, y)),
    operator.pow: lambda add, x, n: (
        n in (2, 3, 4) and functools.reduce(functools.partial(add, operator.mul), [x] * int(n))
    ),
    torch.sym_sum: lambda add, terms: functools.reduce(functools.partial(add, operator.add), terms),
}
# From this length, the LayerNorm kernel uses Welford's method, and not E[x²] - E[x]².
_WELFORD_LENGTH = 256
# The kernels add one term after another, so a longer sum needs float64 to keep its digits.
_LONGEST_FLOAT32_SUM = 2**14


def decompose(program: ExportedProgram, partitioners: Sequence[Any]) -> ExportedProgram:
    """Returns the program in core ATen operators, except for those that a delegate takes whole."""
    table = _for_missing_kernels() | _default_decomposition_table().materialize()
    for partitioner in partitioners:
        for kept in partitioner.ops_to_not_decompose(program)[0]:
            table.pop(kept, None)
    table.update({x: y for x, y in decompositions.TABLE.items() if x not in _HAS_KERNEL} | _TABLE)
    program = program.run_decompositions(table)
    for module in program.graph_module.modules():
        _use_floor_modulo(module)
        _use_known_operators(module)
    return program


def skipping_needless_decompositions() -> contextlib.AbstractContextManager[Any]:
    """Spares the three traces with which ExecuTorch decomposes a program that `decompose` made."""
    run = ExportedProgram.run_decompositions

    def if_needed(program: ExportedProgram, table: Any) -> Any:
        targets = {x.target for x in all_nodes(program.graph_module)}
        is_needed = any(isinstance(x, torch._ops.OpOverload) and x in table for x in targets)
        return run(program, table) if is_needed else program

    return mock.patch.object(ExportedProgram, "run_decompositions", if_needed)


@functools.cache
def _for_missing_kernels() -> dict[Any, Callable[..., Any]]:
    """Returns torch's further decompositions, and ATen's operators for the primitives they use."""
    table = {
        each: function
        for each, function in decomposition_table.items()
        if isinstance(each, torch._ops.OpOverload)
        and each.namespace == "aten"
        and not kernels.is_known(each._schema.name)
        and each not in complex_numbers.KEPT_WHOLE
    }
    table |= {getattr(prims, name).default: getattr(torch, name) for name in _SAME_IN_ATEN.split()}
    return table | {
        prims.convert_element_type.default: torch.Tensor.to,
        prims.iota.default: lambda length, *, start, step, dtype, **_: (
            torch.arange(length, dtype=dtype) * step + start
        ),
    }


def _use_known_operators(module: Any) -> None:
    """Rewrites the operators on sizes and numbers that ExecuTorch lacks."""

    def add(target: Any, *args: Any) -> Any:
        added = module.graph.call_function(target, args)
        added.meta["val"] = target(*torch.fx.map_arg(args, lambda x: x.meta["val"]))
        return added

    for node in [each for each in module.graph.nodes if each.target in _ON_NUMBERS]:
        with module.graph.inserting_before(node):
            if replacement := _ON_NUMBERS[node.target](add, *node.args):
                node.replace_all_uses_with(replacement)
                module.graph.erase_node(node)
    module.recompile()


def _use_floor_modulo(module: Any) -> None:
    """Rewrites `a % b` on sizes as `a - a // b * b`. ExecuTorch's `%` has C's sign rule."""
    for node in module.graph.find_nodes(op="call_function", target=operator.mod):
        values: Any = torch.fx.map_arg(node.args, lambda each: each.meta["val"])
        if not statically_known_true(values[0] >= 0) or not statically_known_true(values[1] > 0):
            with module.graph.inserting_before(node):
                quotient = module.graph.call_function(operator.floordiv, node.args)
                multiple = module.graph.call_function(operator.mul, (quotient, node.args[1]))
            quotient.meta["val"] = values[0] // values[1]
            multiple.meta["val"] = quotient.meta["val"] * values[1]
            node.target, node.args = operator.sub, (node.args[0], multiple)
    module.recompile()


@_replaces(aten.native_layer_norm.default)
def _layer_norm(x: torch.Tensor, shape: Sequence[Any], *arguments: Any) -> Any:
    if statically_known_true(math.prod(shape) >= _WELFORD_LENGTH):
        return NotImplemented
    shift = x.mean(list(range(-len(shape), 0)), keepdim=True)
    result, mean, scale = aten.native_layer_norm(x - shift, shape, *arguments)
    return result, torch.where(shift.isinf(), shift, mean + shift), scale


def _normalize(rows: torch.Tensor, count: int, eps: float) -> Any:
    """Normalizes over the last `count` axes. The other normalization kernels all use E[x²]."""
    result, mean, scale = aten.native_layer_norm(rows, rows.shape[-count:], None, None, eps)
    return result, *(each.reshape(rows.shape[:-count]) for each in (mean, scale))


def _affine(x: torch.Tensor, weight: Any, bias: Any) -> torch.Tensor:
    per_channel = (..., *[None] * (x.dim() - 2))
    x = x if weight is None else x * weight[per_channel]
    return x if bias is None else x + bias[per_channel]


@_replaces(aten.native_group_norm.default)
def _group_norm(x: torch.Tensor, weight: Any, bias: Any, *sizes: Any) -> Any:
    *_, groups, eps = sizes
    result, *statistics = _normalize(x.unflatten(1, (groups, -1)), x.dim() - 1, eps)
    return _affine(result.reshape(x.shape), weight, bias), *statistics


@_replaces(aten._native_batch_norm_legit.no_stats)
def _batch_norm(
    x: torch.Tensor, weight: Any, bias: Any, _training: bool, _momentum: float, eps: float
) -> Any:
    result, *statistics = _normalize(x.transpose(0, 1).contiguous(), x.dim() - 1, eps)
    return _affine(result.transpose(0, 1).contiguous(), weight, bias), *statistics


@_replaces(aten.var_mean.correction)
def _var_mean(x: torch.Tensor, dim: Any = None, *, keepdim: bool = False, **correction: Any) -> Any:
    """Computes the two separately. The kernel gives no mean where the variance is undefined."""
    return torch.var(x, dim, keepdim=keepdim, **correction), x.mean(dim, keepdim)


def _is_long_sum(x: torch.Tensor, dims: Any) -> bool:
    count = math.prod(x.shape[each] for each in dims) if dims and x.dim() else x.numel()
    return x.dtype is torch.float32 and not statically_known_true(count <= _LONGEST_FLOAT32_SUM)


@_replaces(aten.var.correction)
def _variance(x: torch.Tensor, dims: Any = None, **options: Any) -> Any:
    return x.double().var(dims, **options).float() if _is_long_sum(x, dims) else NotImplemented


@_replaces(aten.mean.default, aten.mean.dim)
def _mean(x: torch.Tensor, dims: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    is_xnnpack_pooling = x.dim() == 4 and keepdim and {each % 4 for each in dims or ()} == {2, 3}
    if is_xnnpack_pooling or not _is_long_sum(x, dims):
        return NotImplemented
    return x.double().mean(dims, keepdim).to(dtype or x.dtype)


@_replaces(aten.sum.dim_IntList)
def _sum(x: torch.Tensor, dims: Any, keepdim: bool = False, *, dtype: Any = None) -> Any:
    """Sums long float32 axes in float64, and integers by cumsum, as the kernel adds in float32."""
    if (dtype or x.dtype).is_floating_point or (dtype or x.dtype).is_complex:
        is_long = _is_long_sum(x, dims)
        return x.double().sum(dims, keepdim).to(dtype or x.dtype) if is_long else NotImplemented
    x = x.to(dtype or torch.int64)
    axes = [each % x.dim() for each in dims or range(x.dim()) if x.dim()]
    for axis in sorted(axes, reverse=True):
        padded = aten.constant_pad_nd(x, [0, 0] * (x.dim() - 1 - axis) + [1, 0])  # It may be empty.
        x = padded.cumsum(axis, dtype=x.dtype).select(axis, -1)
        x = x.unsqueeze(axis) if keepdim else x
    return x.clone()


@_replaces(aten.ceil.default, aten.floor.default, aten.round.default, aten.trunc.default)
def _round_integers(x: torch.Tensor) -> Any:
    return NotImplemented if x.is_floating_point() else x.clone()


@_replaces(aten.round.decimals)
def _round(x: torch.Tensor, *, decimals: int) -> torch.Tensor:
    power = 10.0 ** abs(decimals)
    return (x * power).round() / power if decimals >= 0 else (x / power).round() * power


@_replaces(aten.remainder.Tensor, aten.remainder.Scalar)
def _remainder(x: torch.Tensor, divisor: Any) -> Any:
    """Gives an integer remainder the divisor's sign. The kernel gives it the dividend's."""
    if torch.result_type(x, divisor).is_floating_point:
        return NotImplemented
    if not isinstance(divisor, torch.Tensor):
        divisor = torch.scalar_tensor(divisor, dtype=torch.result_type(x, divisor))
    rest = torch.fmod(x, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@_replaces(aten.pow.Scalar, aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor)
def _power(base: Any, exponent: Any) -> Any:
    """Raises integers by repeated squaring. The kernel uses float64, and loses the low bits."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex or dtype is torch.bool:
        return NotImplemented
    value_bits = torch.iinfo(dtype).bits - dtype.is_signed
    bits = exponent.bit_length() if isinstance(exponent, int) else value_bits
    base, exponent = (
        each.to(dtype) if isinstance(each, torch.Tensor) else torch.scalar_tensor(each, dtype=dtype)
        for each in (base, exponent)
    )
    result, square = torch.ones_like(base), base
    for bit in range(bits):
        result = torch.where(exponent.bitwise_and(1 << bit) != 0, result * square, result)
        square = square * square
    return torch.where((exponent < 0) & (base.abs() != 1), 0, result)


@_replaces(aten.sign.default)
def _sign(x: torch.Tensor) -> Any:
    """Gives 0 for NaN, as PyTorch does."""
    return torch.where(x.isnan(), 0, x.sign()) if x.is_floating_point() else NotImplemented


@_replaces(aten.div.Tensor_mode)
def _divide(x: torch.Tensor, divisor: Any, *, rounding_mode: str | None) -> Any:
    """Gives NaN for a floor division of 0 by 0, where the kernel gives an infinity."""
    if rounding_mode != "floor" or not isinstance(divisor, torch.Tensor):
        return NotImplemented
    result = torch.div(x, divisor, rounding_mode=rounding_mode)
    return torch.where(divisor == 0, x / divisor, result) if result.is_floating_point() else result


@_replaces(aten.constant_pad_nd.default)
def _pad(x: torch.Tensor, padding: Sequence[Any], value: float = 0) -> Any:
    """Turns negative padding into a slice."""
    if all(statically_known_true(each >= 0) for each in padding):
        return NotImplemented
    for number, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        axis = x.dim() - 1 - number
        start, cropped = torch.sym_max(-before, 0), torch.sym_max(-after, 0)
        x = aten.slice(x, axis, start, x.shape[axis] - cropped)
    return aten.constant_pad_nd(x, [torch.sym_max(each, 0) for each in padding], value)


@_replaces(aten.index_select.default)
def _index_select(x: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    """Indexes an axis that may be empty, which this kernel refuses even if nothing is selected."""
    if not x.dim() or not index.dim() or statically_known_true(x.shape[dim] > 0):
        return NotImplemented
    return aten.index(x, [*[None] * (dim % x.dim()), index])


@_replaces(aten.cat.default)
def _cat(tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """Pads another axis that may be empty. The kernel would skip the tensors, and their lengths."""
    shape = tensors[0].shape
    others = (axis for axis in range(len(shape)) if axis != dim % len(shape))
    axis = next((x for x in others if not statically_known_true(shape[x] > 0)), None)
    if axis is None or any(each.dim() != len(shape) for each in tensors):
        return NotImplemented
    padding = [0, 0] * (len(shape) - 1 - axis) + [0, 1]
    joined = torch.cat([aten.constant_pad_nd(each, padding) for each in tensors], dim)
    return joined.index_select(axis, torch.arange(shape[axis]))


@_replaces(aten.empty.memory_format, aten.empty_permuted.default, aten.empty_strided.default)
def _empty(shape: Sequence[Any], *_layout: Any, dtype: Any = None, **_: Any) -> torch.Tensor:
    """ExecuTorch's own `empty` takes only fixed sizes."""
    return torch.zeros(shape, dtype=dtype)


@_replaces(aten.bmm.default, aten.mm.default)
def _matmul(left: torch.Tensor, right: torch.Tensor) -> Any:
    """Adds a term of 0 to a sum that may be empty, for which the kernels write nothing."""
    if statically_known_true(left.shape[-1] > 0):
        return NotImplemented
    left = torch.cat([left, left.new_zeros(*left.shape[:-1], 1)], -1)
    return left @ torch.cat([right, right.new_zeros(*right.shape[:-2], 1, right.shape[-1])], -2)


@_replaces(aten.addmm.default)
def _addmm(
    addend: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Any:
    is_empty = not statically_known_true(left.shape[-1] > 0)
    return addend * beta + (left @ right) * alpha if is_empty else NotImplemented


@_replaces(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _squeeze(x: torch.Tensor, dims: Any = None) -> Any:
    """Keeps each dynamic axis, as tracing did. The kernel would drop one whose length is 1."""
    axes = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    fixed = [axis for axis in axes if x.dim() and isinstance(x.shape[axis], int)]
    return aten.squeeze.dims(x, fixed) if fixed else x.view(x.shape)


@_replaces(aten.nonzero.default)
def _nonzero(x: torch.Tensor) -> Any:
    """Works on the flattened tensor. Tracing expects a column-major result, unlike the kernel."""
    if x.dim() < 2:
        return aten.nonzero(x).view(-1).unsqueeze(1) if x.dim() else NotImplemented
    row_major = [math.prod(x.shape[axis + 1 :]) for axis in range(x.dim())]
    lengths, strides = (
        torch.stack([torch.scalar_tensor(size, dtype=torch.int64) for size in sizes])
        for sizes in (x.shape, row_major)
    )
    flat = aten.nonzero(x.flatten()).view(-1).unsqueeze(1)
    return flat.div(strides, rounding_mode="trunc").fmod(lengths)


@_replaces(aten.max_pool2d_with_indices.default)
def _max_pool_with_indices(x: torch.Tensor, *window: Any) -> Any:
    """Propagates NaN, which the kernel skips unless it comes first in its window."""
    if not x.is_floating_point():
        return NotImplemented
    values, indices = aten.max_pool2d_with_indices(x, *window)
    has_nan, of_nan = aten.max_pool2d_with_indices(x.isnan().float(), *window)
    return torch.where(has_nan > 0, math.nan, values), torch.where(has_nan > 0, of_nan, indices)


_replaces(aten.convolution.default)(volumes.convolution_3d)
