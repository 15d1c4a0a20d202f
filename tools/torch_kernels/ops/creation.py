"""Operators that make a tensor from numbers, or that only check one."""

from typing import Any

import torch

from torch_kernels.ir import Expr, Index, Kernel, Method, Result, Value
from torch_kernels.ops.registry import aten, lowers, prims


@lowers(aten.scalar_tensor.default)
def full(method: Method, out: Result, number: Any, **_type: Any) -> Value:
    single = method.compute((), out.dtype, lambda kernel, _: kernel.number(number, out.dtype), 0)
    return single.expand(out.shape)


@lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar)
def _full(method: Method, out: Result, _shape: Any, number: Any, **_type: Any) -> Value:
    return full(method, out, number)


@lowers(aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.zeros)
def _zeros(method: Method, out: Result, *_shape: Any, **_type: Any) -> Value:
    return full(method, out, 0)


@lowers(prims.iota.default)
def _iota(method: Method, out: Result, _length: Any, start: Any, step: Any, **_: Any) -> Value:
    dtype = torch.float64 if out.dtype.is_floating_point else torch.int64

    def compute(kernel: Kernel, index: Index) -> Expr:
        steps = kernel.number(index[0], dtype) * kernel.number(step, dtype)
        return (steps + kernel.number(start, dtype)).to(out.dtype)

    return method.compute(out.shape, out.dtype, compute)


@lowers(aten.arange.start_step, aten.arange.start)
def _arange(method: Method, out: Result, start: Any, _end: Any, step: Any = 1, **_: Any) -> Value:
    return _iota(method, out, out.shape[0], start, step)


@lowers(aten._assert_async)
def _assert(method: Method, _: None, holds: Value, message: str = "an assertion fails") -> None:
    method.require(method.cast(holds, torch.bool), message)


@lowers(aten._assert_scalar.default)
def _assert_scalar(method: Method, _: None, holds: Any, message: str) -> None:
    if holds != True:  # noqa: E712 - it may be sympy's truth, or a condition on sizes
        method.require(full(method, Result((), torch.bool), holds), message)


@lowers(aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default)
def _checked_when_tracing(*_args: Any, **_kwargs: Any) -> None:
    """Adds nothing, since tracing has checked these already."""
