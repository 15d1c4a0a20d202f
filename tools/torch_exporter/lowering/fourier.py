"""Discrete Fourier transforms of complex tensors that are held as a real and an imaginary part."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_exporter.capture.bounds import upper_bound
from torch_exporter.errors import ExportError
from torch_exporter.lowering.constants import constant_folding

_MAX_DIRECT = 64  # Up to this length, one matmul is faster than splitting the transform.
_MAX_MATRIX = 512  # A longer transform that cannot be split becomes a convolution.


class Complex(NamedTuple):
    real: Tensor
    imag: Tensor

    def map(self, function: Any) -> "Complex":
        return Complex(function(self.real), function(self.imag))

    def movedim(self, source: int, destination: int) -> "Complex":
        return self.map(lambda part: part.movedim(source, destination))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def times(self, other: "Complex", multiply: Any = torch.mul) -> "Complex":
        (a, b), (c, d) = self, other
        return Complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _roots(exponents: Tensor, length: Any, dtype: torch.dtype) -> Complex:
    """Returns exp(-2πi · exponents / length). The remainder is taken first, which is exact."""
    angles = (exponents % length).double() * (-2 * math.pi) / length
    return Complex(angles.cos().to(dtype), angles.sin().to(dtype))


def _transform(x: Complex) -> Complex:
    """Transforms the last axis."""
    length, dtype = x.real.shape[-1], x.real.dtype
    if (largest := upper_bound(length)) is None:
        raise ExportError("The length of an FFT has no upper bound. State one with torch._check.")
    is_long = isinstance(length, int) and length > _MAX_DIRECT
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0) if is_long else 1
    if rows > 1:
        return _cooley_tukey(x, rows, length // rows)
    if largest > _MAX_MATRIX:
        return _bluestein(x, 1 << (2 * largest - 1).bit_length())
    with constant_folding(length):
        matrix = _roots(torch.arange(length)[:, None] * torch.arange(length), length, dtype)
    return x.times(matrix, torch.nn.functional.linear)


def _cooley_tukey(x: Complex, rows: int, columns: int) -> Complex:
    with constant_folding():
        twiddles = _roots(
            torch.arange(columns)[:, None] * torch.arange(rows), rows * columns, x.real.dtype
        )
    x = _transform(x.map(lambda part: part.unflatten(-1, (rows, columns)).mT)).times(twiddles)
    return _transform(x.map(lambda part: part.mT)).map(lambda part: part.mT.flatten(-2))


def _bluestein(x: Complex, padded: int) -> Complex:
    """Transforms any length as a convolution with a chirp, of a fixed length that splits well."""
    length, dtype = x.real.shape[-1], x.real.dtype
    steps = torch.arange(padded)
    chirp = _roots(torch.minimum(steps, padded - steps).square(), 2 * length, dtype)
    is_given = steps < length
    x = x.map(lambda part: torch.where(is_given, part.index_select(-1, steps * is_given), 0))
    product = _transform(x.times(chirp)).times(_transform(chirp.conjugate()))
    result = _transform(product.conjugate()).conjugate().times(chirp)
    return result.map(lambda part: part.index_select(-1, torch.arange(length)) / padded)


def complex_to_complex(
    x: Complex, dims: Sequence[int], normalization: int, forward: bool
) -> Complex:
    """`normalization` is 0 for none, 1 to divide by the root of the length, and 2 by the length."""
    dtype = x.real.dtype
    x = (x if forward else x.conjugate()).map(
        lambda part: part.to(torch.promote_types(dtype, torch.float32))
    )
    for dim in dims:
        x = _transform(x.movedim(dim, -1)).movedim(-1, dim)
    if normalization:
        count = torch.scalar_tensor(
            math.prod(x.real.shape[dim] for dim in dims), dtype=x.real.dtype
        )
        x = x.map(lambda part: part / (count if normalization == 2 else count.sqrt()))
    return (x if forward else x.conjugate()).map(lambda part: part.to(dtype))


def real_to_complex(x: Complex, dims: Sequence[int], normalization: int, onesided: bool) -> Complex:
    result, kept = complex_to_complex(x, dims, normalization, True), x.real.shape[dims[-1]] // 2 + 1
    return (
        result.map(lambda part: part.index_select(dims[-1], torch.arange(kept)))
        if onesided
        else result
    )


def complex_to_real(x: Complex, dims: Sequence[int], normalization: int, length: Any) -> Tensor:
    *others, last = dims
    x = complex_to_complex(x, others, normalization, False).movedim(last, -1)
    # The other half of the spectrum mirrors the given one. Its two ends count as real.
    steps = torch.arange(length)
    real, imag = x.map(lambda part: part.index_select(-1, torch.minimum(steps, length - steps)))
    imag = torch.where((steps == 0) | (2 * steps == length), 0, imag * (length - 2 * steps).sign())
    return complex_to_complex(Complex(real, imag), [-1], normalization, False).real.movedim(
        -1, last
    )
