"""Tall matrices of full column rank: a test for them, a projection, and their QR factorisation.

All three start with a step of shifted Cholesky QR (Fukaya et al., "Shifted Cholesky QR for
computing the QR factorization of ill-conditioned matrices", 2020). With a second step, errors grow
as the condition number, where those of the Gram matrix grow as its square.
"""

import math
from typing import NamedTuple

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import finite_or_identity, identity, matmul, tmatmul, transpose
from riemkit.numerics._norms import every, largest
from riemkit.numerics._scalar import nonzero
from riemkit.numerics.linalg._orthonormal import polar_factor

_ZERO_LENGTH = 2.0**-10  # Of the columns that replace a zero matrix, which has no scale of its own.
_FIRST_FILL, _MAX_FILLS = 1 / 8, 24


class QR(NamedTuple):
    """A matrix as `q r`, with the inverse of the triangular `r`."""

    q: Tensor
    r: Tensor
    inverse: Tensor


def qr_of(*matrices: Tensor) -> list[QR]:
    """The factorisations, with every derivative, of matrices of one rank and one batch shape."""
    roughs = _rough_qr(*matrices)
    factors = _cholesky([tmatmul(rough.q, rough.q) for rough in roughs])
    return [
        QR(matmul(rough.q, inverse), matmul(r, rough.r), matmul(rough.inverse, inverse))
        for rough, (r, inverse) in zip(roughs, factors, strict=True)
    ]


def have_full_rank(*matrices: Tensor, slack: float) -> Tensor:
    """Whether all have columns that are in range, and independent beyond rounding.

    Scaled to length 1, they must have no singular value below `_margin / √slack`.
    """
    matrices = tuple(map(ops.stop_gradient, matrices))
    grams = ops.stack([tmatmul(rough.q, rough.q) for rough in _rough_qr(*matrices)])
    in_range = [every(ops.abs(a) <= constant(2 / _least(a), a), 2) for a in matrices]
    return ops.all(_is_regular(grams, slack) & ops.stack(in_range), axis=0)


def to_full_rank(a: Tensor, *, by_column: bool) -> Tensor:
    """`a` if it has full rank beyond rounding, or else `a` with its null space filled in.

    Args:
        a: The matrices.
        by_column: Whether each column has a unit of its own, in which it is measured.
    """
    return straight_through(a, (_filled_by_column if by_column else _filled_as_whole)(a))


def column_peaks(a: Tensor) -> Tensor:
    """The largest magnitude in each column, as a row."""
    return transpose(largest(transpose(ops.abs(a))))


def well_conditioned(noise: Tensor) -> Tensor:
    """Matrices with singular values from 1 to about 2, from standard normal numbers."""
    return polar_factor(noise) + noise / constant(2 * math.sqrt(noise.shape[-2]), noise)


def _filled(a: Tensor, *, by_column: bool) -> Tensor:
    """Add generic columns on the null space, of about √epsilon, and more until none is left."""
    n, k = a.shape[-2:]

    def iterate(a: Tensor, rounds: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        [(q, r, _)] = _rough_qr(a, by_column=by_column)
        gram = tmatmul(q, q)
        stays = _is_regular(gram, slack=1) | ~every(ops.isfinite(gram), 2)

        def fill(a: Tensor) -> Tensor:
            null, count = identity(a) - gram, ops.cast(rounds + 1, dtype_of(a))
            noise = ops.sin(100 * count * native.generic((n, k), a)) * math.sqrt(2 / n)
            new = matmul(noise, matmul(null, null))
            new = (new - matmul(q, tmatmul(q, new))) * ops.minimum(_FIRST_FILL * count * count, 1)
            return ops.where(stays, a, a + matmul(new, r))

        is_due = ~ops.all(stays)
        return native.cond(is_due, fill, a), rounds + 1, is_due

    excess = _units(a, by_column) * constant(_least(a), a)
    in_range = a / nonzero(4 * excess, excess <= 1)
    return ops.while_loop(
        lambda _, rounds, unfinished: unfinished & (rounds < _MAX_FILLS),
        iterate,
        (in_range, native.full((), 0, a, "int32"), native.full((), True, a, "bool")),
    )[0]


@native.nondifferentiable
def _filled_by_column(a: Tensor) -> Tensor:
    return _filled(a, by_column=True)


@native.nondifferentiable
def _filled_as_whole(a: Tensor) -> Tensor:
    return _filled(a, by_column=False)


def _rough_qr(*matrices: Tensor, by_column: bool = True) -> list[QR]:
    """For each matrix a constant `r`, and a `q` whose singular values are `σ / √(σ² + margin)`.

    Here `σ` are those of the matrix with each column, or else the longest, scaled to length 1.
    """

    def shifted_gram(a: Tensor) -> Tensor:
        gram = tmatmul(a, a)
        squares = ops.maximum(gram if by_column else largest(gram, 2), 1)
        return gram + constant(_margin(a), a) * identity(a) * squares

    pairs = [(a, _units(a, by_column)) for a in matrices]
    factors = _cholesky([shifted_gram(ops.stop_gradient(a) / units) for a, units in pairs])
    result = []
    for (a, units), (r, inverse) in zip(pairs, factors, strict=True):
        inverse = inverse / transpose(units)
        result.append(QR(matmul(a, inverse), r * units, inverse))
    return result


def _cholesky(grams: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """The upper factor of each, and its inverse. One call serves all, as it is slow to compile."""
    lower = native.cholesky(ops.stack(grams))
    inverse = native.invert_lower(lower)
    return [(transpose(lower[i]), transpose(inverse[i])) for i in range(len(grams))]


def _is_regular(gram: Tensor, slack: float) -> Tensor:
    """The test of `have_full_rank`, from the Gram matrix of a rough `q`."""
    shifted = finite_or_identity(gram) - constant(_margin(gram) / slack, gram) * identity(gram)
    return every(ops.isfinite(gram), 2) & native.is_positive_definite(shifted)


def _units(a: Tensor, by_column: bool) -> Tensor:
    """The largest magnitude in each column, or in the matrix if the column is 0 or has no unit."""
    peaks, least = column_peaks(ops.stop_gradient(a)), _least(a)
    whole, of_zero = largest(peaks), _ZERO_LENGTH / (_FIRST_FILL * math.sqrt(_margin(a)))
    whole = ops.where(whole < constant(least, a), constant(of_zero, a), whole)
    return ops.where(peaks < constant(least, a), whole, peaks) if by_column else whole


def _margin(a: Tensor) -> float:
    """A bound on the rounding error of the Gram matrix of columns of length 1."""
    return 8 * (8 + a.shape[-1]) * epsilon(dtype_of(a))


def _least(a: Tensor) -> float:
    """A unit between this and its inverse keeps `r` and the inverse of `r` finite."""
    info = np.finfo(dtype_of(a))
    return float(info.tiny / info.eps) / 16
