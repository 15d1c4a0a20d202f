"""Short formulas for elementwise operators, and for a few products and distances."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering.decompositions.registry import aten, decomposes


def in_float64(*operators: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a function of float64 tensors for operators whose result is a float."""

    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def decomposed(*args: Any) -> Tensor:
            tensors = [each for each in args if isinstance(each, Tensor)]
            dtype = torch.result_type(tensors[0], tensors[-1])
            if dtype.is_complex:
                return NotImplemented  # type: ignore[no-any-return]
            if not dtype.is_floating_point:  # Eager rounds integers to this dtype first.
                dtype = torch.get_default_dtype()
                args = tuple(x.to(dtype) if isinstance(x, Tensor) else x for x in args)
            return function(*(x.double() if isinstance(x, Tensor) else x for x in args)).to(dtype)

        decomposes(*operators)(decomposed)
        return function

    return register


in_float64(aten.exp2.default)(lambda x: torch.pow(torch.full_like(x, 2), x))
in_float64(aten.angle.default)(lambda x: torch.where(x.isnan(), x, (x < 0).double() * math.pi))


@in_float64(aten.hypot.default)
def _hypot(x: Tensor, y: Tensor) -> Tensor:
    scale = torch.maximum(x.abs(), y.abs())
    scaled = ((x / scale).square() + (y / scale).square()).sqrt() * scale
    return torch.where(x.isinf() | y.isinf(), math.inf, torch.where(scale == 0, 0, scaled))


@decomposes(aten.signbit.default)
def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | ((x == 0) & (1 / x.float() < 0))


@in_float64(aten.copysign.Tensor, aten.copysign.Scalar)
def _copysign(x: Tensor, sign: Any) -> Tensor:
    sign = sign if isinstance(sign, Tensor) else torch.full_like(x, sign)
    return torch.where(_signbit(sign), -x.abs(), x.abs())


def _skipping_nan(choose: Any, x: Tensor, y: Tensor) -> Any:
    return choose(torch.where(x.isnan(), y, x), torch.where(y.isnan(), x, y))


decomposes(aten.fmax.default)(functools.partial(_skipping_nan, torch.maximum))
decomposes(aten.fmin.default)(functools.partial(_skipping_nan, torch.minimum))


@decomposes(aten.frexp.Tensor)
def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    wide, is_usual = x.double(), x.isfinite() & (x != 0)
    exponent = torch.where(is_usual, wide.abs().log2().floor(), 0)
    fraction = wide / torch.pow(torch.full_like(wide, 2), exponent)
    # The logarithm may have been rounded up to a whole number.
    is_large = is_usual & (fraction.abs() >= 1)
    return torch.where(is_large, fraction / 2, fraction).to(x.dtype), (exponent + is_large).int()


def _scaled_sum(addend: Tensor, product: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if not (addend.is_floating_point() or addend.is_complex()):
        beta, alpha = int(beta), int(alpha)
    result: Tensor = addend * beta + product * alpha
    return result.to(addend.dtype)


@decomposes(aten.addbmm.default)
def _addbmm(addend: Tensor, left: Tensor, right: Tensor, **factors: Any) -> Tensor:
    return _scaled_sum(addend, torch.bmm(left, right).sum(0), **factors)


@decomposes(aten.addmv.default)
def _addmv(addend: Tensor, matrix: Tensor, vector: Tensor, **factors: Any) -> Tensor:
    return _scaled_sum(addend, (matrix @ vector[:, None])[:, 0], **factors)


@decomposes(aten.bilinear.default)
def _bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    halfway = torch.nn.functional.linear(x, weight.mT.flatten(0, 1))
    result = (halfway.unflatten(-1, (weight.shape[0], -1)) * y[..., None, :]).sum(-1)
    return result if bias is None else result + bias


@decomposes(aten._cdist_forward.default)
def _cdist(x: Tensor, y: Tensor, p: float, _mode: Any) -> Any:
    gaps = x[..., :, None, :] - y[..., None, :, :]
    # The kernel's maximum skips NaN.
    return torch.linalg.vector_norm(
        torch.where(gaps.isnan(), 0, gaps) if p == math.inf else gaps, p, -1
    )


@decomposes(aten._pdist_forward.default)
def _pdist(x: Tensor, p: float = 2) -> Any:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


@decomposes(aten.diagonal_scatter.default)
def _diagonal_scatter(
    x: Tensor, source: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    moved, steps = x.movedim((dim1, dim2), (0, 1)), torch.arange(source.shape[-1])
    indices = steps + max(-offset, 0), steps + max(offset, 0)
    return (
        moved.index_put(indices, source.movedim(-1, 0).to(x.dtype))
        .movedim((0, 1), (dim1, dim2))
        .contiguous()
    )


@decomposes(aten.as_strided_scatter.default)
def _as_strided_scatter(
    x: Tensor, source: Tensor, size: Sequence[Any], stride: Sequence[Any], offset: Any = None
) -> Any:
    if not x.is_contiguous() or x.storage_offset() != 0:
        return NotImplemented
    positions = torch.arange(x.numel()).as_strided(size, stride, offset or 0)
    return x.reshape(-1).index_put((positions,), source).view(x.shape)
