"""Solves, inverses and factorizations of small matrices, with one unrolled step for each row."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_exporter.lowering.decompositions.registry import aten, decomposes, require

MAX_ROWS = 64


def _for_small_matrices(*operators: Any, argument: int = 0) -> Callable[[Any], Any]:
    """Registers a decomposition for when that argument is a small real matrix of fixed size."""

    def register(function: Any) -> Any:
        def if_small(*args: Any, **kwargs: Any) -> Any:
            matrix = args[argument]
            is_small = all(isinstance(n, int) and n <= MAX_ROWS for n in matrix.shape[-2:])
            return (
                function(*args, **kwargs)
                if is_small and not matrix.is_complex()
                else NotImplemented
            )

        decomposes(*operators)(if_small)
        return function

    return register


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype).expand(like.shape)


def _first_true(flags: Tensor) -> Tensor:
    """Returns LAPACK's `info`: the first true position on the last axis, from 1, or else 0."""
    return torch.cat([flags.new_zeros(*flags.shape[:-1], 1), flags], -1).int().argmax(-1).int()


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(0, -2, -1)


def _swapped(rows: Tensor, k: int, other: Tensor) -> Tensor:
    """Returns the matrices with row k and row `other`, of shape (..., 1), swapped."""
    steps = torch.arange(rows.shape[-2])
    order = torch.where(steps == k, other, torch.where(steps == other, k, steps))
    return rows.gather(-2, order[..., None].expand(rows.shape))


def _factorize(matrix: Tensor, pivot: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the packed LU factors by partial pivoting, the pivots from 1, and `info`."""
    rows, columns = (torch.arange(n) for n in matrix.shape[-2:])
    pivots = [torch.zeros(*matrix.shape[:-2], 0, dtype=torch.int64)]
    for k in range(min(matrix.shape[-2:])):
        pivots.append(
            matrix[..., k : None if pivot else k + 1, k].abs().argmax(-1, keepdim=True) + k
        )
        matrix = _swapped(matrix, k, pivots[-1])
        head = matrix[..., k : k + 1, k : k + 1]
        factors = matrix[..., k : k + 1] / torch.where(head == 0, 1, head)
        below = torch.where(columns > k, matrix - factors * matrix[..., k : k + 1, :], matrix)
        matrix = torch.where(rows[:, None] > k, torch.where(columns == k, factors, below), matrix)
    return matrix, torch.cat(pivots, -1).int() + 1, _first_true(_diagonal(matrix) == 0)


def _substitute(matrix: Tensor, values: Tensor, upper: bool, is_unit: bool = False) -> Tensor:
    """Solves `matrix @ result = values`, reading only one triangle of the matrix."""
    batch = torch.broadcast_shapes(matrix.shape[:-2], values.shape[:-2])
    values, rows = (
        values.expand(*batch, *values.shape[-2:]),
        torch.arange(matrix.shape[-1])[:, None],
    )
    for k in range(matrix.shape[-1])[:: -1 if upper else 1]:
        solved = values[..., k : k + 1, :]
        solved = solved if is_unit else solved / matrix[..., k : k + 1, k : k + 1]
        rest = torch.where(
            rows < k if upper else rows > k, values - matrix[..., k : k + 1] * solved, values
        )
        values = torch.where(rows == k, solved, rest)
    return values.clone()


def _permutation(pivots: Tensor, count: int) -> Tensor:
    """Returns the row that ends up in each place, as (..., count, 1)."""
    order = torch.arange(count)[:, None].expand(*pivots.shape[:-1], count, 1)
    for k in range(pivots.shape[-1]):
        order = _swapped(order, k, pivots[..., k : k + 1].long() - 1)
    return order


@_for_small_matrices(aten.linalg_lu_factor_ex.default)
def _lu_factor_ex(matrix: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    factors, pivots, info = _factorize(matrix, pivot)
    if check_errors:
        require(info == 0, "a matrix cannot be factorized, as it is singular")
    return factors, pivots, info


@_for_small_matrices(aten.linalg_lu_factor.default)
def _lu_factor(matrix: Tensor, *, pivot: bool = True) -> Any:
    return _lu_factor_ex(matrix, pivot=pivot, check_errors=True)[:2]


@_for_small_matrices(aten.lu_unpack.default)
def _lu_unpack(
    factors: Tensor, pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Any:
    rows, count, nothing = factors.shape[-2], min(factors.shape[-2:]), factors.new_zeros(0)
    lower = factors[..., :count].tril(-1) + torch.eye(rows, count, dtype=factors.dtype)
    triangles = (
        (lower, factors[..., :count, :].triu()) if unpack_data else (nothing, nothing.clone())
    )
    if not unpack_pivots:
        return nothing.clone(), *triangles
    return (_permutation(pivots, rows).mT == torch.arange(rows)[:, None]).to(
        factors.dtype
    ), *triangles


@_for_small_matrices(aten.linalg_lu.default)
def _lu(matrix: Tensor, *, pivot: bool = True) -> Any:
    return _lu_unpack(*_factorize(matrix, pivot)[:2], unpack_pivots=pivot)


@_for_small_matrices(aten.linalg_lu_solve.default)
def _lu_solve(
    factors: Tensor, pivots: Tensor, values: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(factors, pivots, values.mT, adjoint=not adjoint).mT  # type: ignore[no-any-return]
    order, values = torch.broadcast_tensors(_permutation(pivots, factors.shape[-1]), values)
    if not adjoint:
        return _substitute(
            factors, _substitute(factors, values.gather(-2, order), False, True), True
        )
    solved = _substitute(factors.mT, _substitute(factors.mT, values, False), True, True)
    return torch.zeros_like(solved).scatter(-2, order, solved)


@_for_small_matrices(aten._linalg_solve_ex.default)
def _solve_ex(
    matrix: Tensor, values: Tensor, *, left: bool = True, check_errors: bool = False
) -> Any:
    factors, pivots, info = _lu_factor_ex(matrix, check_errors=check_errors)
    is_vector = values.dim() == 1 or (
        values.dim() == matrix.dim() - 1 and values.shape == matrix.shape[:-1]
    )
    result = _lu_solve(factors, pivots, values[..., None] if is_vector else values, left=left)
    return result[..., 0] if is_vector else result, factors, pivots, info


@_for_small_matrices(aten.linalg_solve.default)
def _solve(matrix: Tensor, values: Tensor, *, left: bool = True) -> Any:
    return _solve_ex(matrix, values, left=left, check_errors=True)[0]


@_for_small_matrices(aten.linalg_inv_ex.default)
def _inverse_ex(matrix: Tensor, *, check_errors: bool = False) -> Any:
    factors, pivots, info = _lu_factor_ex(matrix, check_errors=check_errors)
    return _lu_solve(factors, pivots, _identity(matrix)), info


@_for_small_matrices(aten.linalg_inv.default)
def _inverse(matrix: Tensor) -> Any:
    return _inverse_ex(matrix, check_errors=True)[0]


@decomposes(aten.linalg_tensorinv.default)
def _tensor_inverse(x: Tensor, ind: int = 2) -> Any:
    return torch.linalg.inv(x.flatten(ind).flatten(0, ind - 1)).reshape(
        *x.shape[ind:], *x.shape[:ind]
    )


def _signed_diagonal(factors: Tensor, pivots: Tensor) -> Tensor:
    is_swap = pivots != torch.arange(1, factors.shape[-1] + 1)
    return torch.where(is_swap, -_diagonal(factors), _diagonal(factors))


@_for_small_matrices(aten._linalg_det.default)
def _determinant(matrix: Tensor) -> Any:
    factors, pivots, _ = _factorize(matrix)
    return _signed_diagonal(factors, pivots).prod(-1), factors, pivots


@_for_small_matrices(aten._linalg_slogdet.default)
def _log_determinant(matrix: Tensor) -> Any:
    factors, pivots, _ = _factorize(matrix)
    diagonal = _signed_diagonal(factors, pivots)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), factors, pivots


@_for_small_matrices(aten.linalg_solve_triangular.default)
def _solve_triangular(
    matrix: Tensor, values: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if left:
        return _substitute(matrix, values, upper, unitriangular)
    return _substitute(matrix.mT, values.mT, not upper, unitriangular).mT


@_for_small_matrices(aten.triangular_solve.default, argument=1)
def _triangular_solve(
    values: Tensor,
    matrix: Tensor,
    upper: bool = True,
    transpose: bool = False,
    is_unit: bool = False,
) -> Any:
    result = _substitute(matrix.mT if transpose else matrix, values, upper != transpose, is_unit)
    return result, matrix.expand(*result.shape[:-2], *matrix.shape[-2:]).clone()


@_for_small_matrices(aten.linalg_cholesky_ex.default)
def _cholesky_ex(matrix: Tensor, *, upper: bool = False, check_errors: bool = False) -> Any:
    rest, rows = matrix.mT if upper else matrix, torch.arange(matrix.shape[-1])[:, None]
    columns = [matrix[..., :0]]
    for k in range(matrix.shape[-1]):
        columns.append(
            torch.where(rows >= k, rest[..., k : k + 1] / rest[..., k : k + 1, k : k + 1].sqrt(), 0)
        )
        rest = rest - columns[-1] * columns[-1].mT
    lower = torch.cat(columns, -1)
    info = _first_true(~(_diagonal(lower) > 0))
    if check_errors:
        require(info == 0, "a matrix cannot be factorized, as it is not positive definite")
    return lower.mT if upper else lower, info


@_for_small_matrices(aten.linalg_cholesky.default)
def _cholesky(matrix: Tensor, *, upper: bool = False) -> Any:
    return _cholesky_ex(matrix, upper=upper, check_errors=True)[0]


@_for_small_matrices(aten.cholesky_solve.default, argument=1)
def _cholesky_solve(values: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    return _substitute(lower.mT, _substitute(lower, values, False), True)


@_for_small_matrices(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Any:
    return _cholesky_solve(_identity(factor), factor, upper)


@decomposes(aten.linalg_matrix_exp.default)
def _matrix_exp(matrix: Tensor) -> Any:
    """Sums the Taylor series of the matrix scaled to a norm below 1, and squares that back."""
    if matrix.is_complex():
        return NotImplemented
    wide, most = matrix.double(), 24
    squarings = wide.abs().sum((-2, -1), keepdim=True).log2().ceil().clamp(0, most)
    wide, identity = wide / 2**squarings, _identity(wide)
    result = functools.reduce(
        lambda total, k: identity + wide @ total / k, range(16, 0, -1), identity
    )
    for step in range(most):
        result = torch.where(step < squarings, result @ result, result)
    return result.to(matrix.dtype)
