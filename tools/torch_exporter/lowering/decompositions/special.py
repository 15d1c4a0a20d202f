"""The gamma and error functions and their relatives. All are computed in float64."""

import math
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from torch_exporter.lowering.constants import constant_folding
from torch_exporter.lowering.decompositions.elementwise import in_float64
from torch_exporter.lowering.decompositions.registry import aten

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4, ...
_SHIFT = 12  # Stirling's series is exact to float64 from here on.
_QUADRATURE_POINTS = 64
_SERIES_TERMS = 128


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Evaluates by Horner's rule. The constant term comes first."""
    result = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + float(coefficient)
    return result


def _steps(x: Tensor, count: int) -> Tensor:
    """Returns x, x + 1, ... along a new last axis."""
    return x[..., None] + torch.arange(count)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


@in_float64(aten.lgamma.default)
def _lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    y = positive + _SHIFT
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (y - 0.5) * y.log() - y + math.log(2 * math.pi) / 2 + _polynomial(y**-2, terms) / y
    result = stirling - _steps(positive, _SHIFT).log().sum(-1)
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - result
    return torch.where(x.isinf(), math.inf, torch.where(x < 0, reflected, result))


@in_float64(aten.digamma.default)
def _digamma(x: Tensor) -> Tensor:
    positive = torch.where(x < 0, 1 - x, x)
    y = positive + _SHIFT
    terms = [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))]
    result = y.log() - 0.5 / y - _polynomial(y**-2, terms) - (1 / _steps(positive, _SHIFT)).sum(-1)
    reflected = torch.where(
        _is_pole(x), math.nan, result - math.pi / (math.pi * (x - x.round())).tan()
    )
    return torch.where(x < 0, reflected, result)


@in_float64(aten.polygamma.default)
def _polygamma(n: int, x: Tensor) -> Tensor:
    if not n:
        return _digamma(x)
    positive, sign = torch.where(x < 0, 1 - x, x), (-1) ** (n + 1)
    y = positive + _SHIFT
    terms = [b * math.perm(2 * k + n - 1, n - 1) for k, b in enumerate(_BERNOULLI, 1)]
    tail = y**-n * (_polynomial(y**-2, [math.factorial(n - 1), *terms]) + math.factorial(n) / 2 / y)
    result = sign * (
        tail + float(math.factorial(n)) * (_steps(positive, _SHIFT) ** -(n + 1)).sum(-1)
    )
    # The reflection formula takes the nth derivative of the cotangent, a polynomial in it.
    derivative = numpy.polynomial.Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * numpy.polynomial.Polynomial([-math.pi, 0, -math.pi])
    cotangent = 1 / (math.pi * (x - x.round())).tan()
    reflected = -sign * result - _polynomial(cotangent, list(map(float, derivative.coef.real)))
    at_pole = _is_pole(x) if n > 1 else _is_pole(x) & x.isfinite()
    result = torch.where(at_pole, sign * math.inf, torch.where(x < 0, reflected, result))
    return torch.where(x == math.inf, math.nan, result) if n > 1 else result


def _incomplete_gamma(a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the regularized lower and upper functions. The smaller one is computed directly."""
    a, x = torch.broadcast_tensors(a, x)
    with constant_folding():
        nodes, weights = map(
            torch.from_numpy, numpy.polynomial.legendre.leggauss(_QUADRATURE_POINTS)
        )
    is_lower, reach, scale = x < a + 1, 40 + 12 * a.sqrt(), torch.lgamma(a)
    half = torch.where(is_lower, -torch.minimum(x, reach), reach) / 2
    t = x[..., None] + half[..., None] * (nodes + 1)
    integral = (((a - 1)[..., None] * t.log() - t - scale[..., None]).exp() * weights).sum(
        -1
    ) * half.abs()
    # For a small `a` the integrand is not smooth at 0, but the power series converges quickly.
    logs = (x[..., None].log() - _steps(a, _SERIES_TERMS).log()).cumsum(-1)
    series = (logs + ((a - 1) * x.log() - x - scale)[..., None]).exp().sum(-1)
    direct = torch.where(is_lower & (a < 100), series, integral)
    is_all, is_none = (a == 0) | x.isinf(), (x == 0) | a.isinf()
    direct, is_lower = torch.where(is_all | is_none, 0, direct), is_none | (is_lower & ~is_all)
    direct = torch.where(~((a >= 0) & (x >= 0)) | (is_all & is_none), math.nan, direct)
    return torch.where(is_lower, direct, 1 - direct), torch.where(is_lower, 1 - direct, direct)


in_float64(aten.igamma.default)(lambda a, x: _incomplete_gamma(a, x)[0])
in_float64(aten.igammac.default)(lambda a, x: _incomplete_gamma(a, x)[1])


@in_float64(aten.special_erfcx.default)
def _erfcx(x: Tensor) -> Tensor:
    """Returns exp(x²) erfc(x), by a continued fraction where 1 - erf(x) would lose its digits."""
    fraction = x
    for k in range(16, 0, -1):
        fraction = x + k / 2 / fraction
    return torch.where(x > 3.5, 1 / math.sqrt(math.pi) / fraction, (x * x).exp() * (1 - x.erf()))


@in_float64(aten.erfc.default)
def _erfc(x: Tensor) -> Tensor:
    return torch.where(x > 0, _erfcx(x) * (-x * x).exp(), 1 - x.erf())


@in_float64(aten.special_log_ndtr.default)
def _log_ndtr(x: Tensor) -> Tensor:
    t = x.abs() * math.sqrt(0.5)
    log_tail = (_erfcx(t) / 2).log() - t * t
    return torch.where(x < 0, log_tail, (-log_tail.exp()).log1p())


def _inverse_erfc(q: Tensor) -> Tensor:
    """Inverts erfc for q up to 1, by Newton's method from Winitzki's approximation."""
    log = (q * (2 - q)).log()
    middle = 2 / (math.pi * 0.147) + log / 2
    x = ((middle * middle - log / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(2):
        scaled = _erfcx(x)
        x = x + (scaled.log() - x * x - q.log()) * scaled * (math.sqrt(math.pi) / 2)
    return torch.where(q == 0, math.inf, x)


@in_float64(aten.erfinv.default)
def _erfinv(y: Tensor) -> Tensor:
    near_zero = y * (math.sqrt(math.pi) / 2) * (1 + y * y * (math.pi / 12))
    return torch.where(y.abs() < 1e-4, near_zero, _inverse_erfc(1 - y.abs()) * y.sign())


@in_float64(aten.special_ndtri.default)
def _ndtri(p: Tensor) -> Tensor:
    return _inverse_erfc(2 * torch.minimum(p, 1 - p)) * (p - 0.5).sign() * math.sqrt(2)


def _scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    """Returns exp(-|x|) I(x), by the power series up to 30 and by the asymptotic one beyond."""
    size, k = x.abs(), torch.arange(1, 64).double()
    logs = (2 * (size[..., None] / 2).log() - (k * (k + order)).log()).cumsum(-1)
    series = (1 + logs.exp().sum(-1)) * (size / 2) ** order * (-size).exp()
    factors = [((2 * n - 1) ** 2 - 4 * order) / (8 * n) for n in range(1, 12)]
    asymptotic = _polynomial(1 / size, numpy.cumprod([1, *factors]).tolist())
    result = torch.where(size <= 30, series, asymptotic / (2 * math.pi * size).sqrt())
    return result * x.sign() if order else result


in_float64(aten.special_spherical_bessel_j0.default)(
    lambda x: torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x))
)
in_float64(aten.special_i0e.default)(lambda x: _scaled_bessel_i(0, x))
in_float64(aten.special_i1e.default)(lambda x: _scaled_bessel_i(1, x))
in_float64(aten.i0.default, aten.special_modified_bessel_i0.default)(
    lambda x: _scaled_bessel_i(0, x) * x.abs().exp()
)
in_float64(aten.special_i1.default, aten.special_modified_bessel_i1.default)(
    lambda x: _scaled_bessel_i(1, x) * x.abs().exp()
)
