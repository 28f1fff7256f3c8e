"""Symmetric eigendecompositions, at full precision on every backend."""

import math
from typing import NamedTuple, Self

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import dtype_of, epsilon
from riemkit.numerics._matrix import (
    congruence,
    diagonal,
    finite_or_identity,
    identity,
    matmul,
    reorthonormalize,
    sym,
    tmatmul,
    transpose,
)
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import dot, every, length, range_scale
from riemkit.numerics._scalar import nan_where, nonzero

_MAX_SWEEPS = 8


class Spectrum(NamedTuple):
    """A symmetric matrix as `basis rotated basisᵀ`, where `rotated` is `diag(values)`.

    `values`, an ascending row, and `basis` are constants. `rotated` carries the whole derivative,
    which unlike that of eigenvectors exists where eigenvalues repeat. Its value is diagonal only to
    rounding, so the functions of `_spectral.py` compute with `values` and differentiate in it.
    """

    values: Tensor
    basis: Tensor
    rotated: Tensor

    @classmethod
    @memoized
    def of(cls, x: Tensor) -> Self:
        """The eigendecomposition of the symmetric part of `x`."""
        values, basis = eigh(x)
        return cls(values, basis, sym(congruence(transpose(basis), x)))

    def matrix(self) -> Tensor:
        """The matrix itself."""
        return self.from_eigenbasis(self.rotated)

    def to_eigenbasis(self, a: Tensor) -> Tensor:
        """`basisᵀ a basis`, symmetrised."""
        return sym(congruence(transpose(self.basis), a))

    def from_eigenbasis(self, a: Tensor) -> Tensor:
        """`basis a basisᵀ`, symmetrised."""
        return sym(congruence(self.basis, a))

    def difference(self, other: Self, loewner: Tensor, offset: Tensor) -> Tensor:
        """`f(y) − f(x)` for this matrix `x`, with the relative accuracy of `y − x`.

        Args:
            other: The spectrum of `y`.
            loewner: At `[i, j]`, the divided difference of f between the i-th eigenvalue of `y` and
                the j-th of `x`.
            offset: `y − x`.
        """
        mixed = loewner * matmul(tmatmul(other.basis, offset), self.basis)
        return sym(matmul(matmul(other.basis, mixed), transpose(self.basis)))


@native.nondifferentiable
def eigh(a: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, as an ascending row, and eigenvectors. NaN for a matrix that is not finite."""
    scale = range_scale(a, 2)
    scale = scale * ops.sqrt(range_scale(a * scale, 2))  # Rounding errors are squared too.
    a = sym(a * scale)
    finite = finite_or_identity(a)
    values, basis = native.factorize(ops.eigh, finite)
    values, basis = values[..., None, :], reorthonormalize(basis)
    if native.has_rough_eigh:
        values, basis = _jacobi(finite, basis)
    return nan_where(~every(ops.isfinite(a), 2), values / scale), basis


def _jacobi(a: Tensor, basis: Tensor) -> tuple[Tensor, Tensor]:
    """Refine nearly right eigenvectors by Jacobi rotations. Returns the eigenvalues and them."""
    n = a.shape[-1]
    eye, index = identity(a), native.arange(n, a)
    tolerance2 = dot(a, a, 2) * (2 + math.sqrt(n)) ** 2 * epsilon(dtype_of(a)) ** 2

    def is_unfinished(rounds: Tensor, a: Tensor, _: Tensor) -> Tensor:
        rest = a * (1 - eye)
        return (rounds < _MAX_SWEEPS * n) & ops.any(dot(rest, rest, 2) > tolerance2)

    def rotate(rounds: Tensor, a: Tensor, basis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        partner = (rounds + n - index) % n  # Every pair meets once in n rounds.

        def swap(b: Tensor) -> Tensor:
            return ops.take(b, partner, axis=-1)

        coupling = diagonal(swap(sym(a) * (1 - eye)))
        gap = (diagonal(a) - swap(diagonal(a))) / 2
        size = ops.abs(gap) + length(ops.stack([gap, coupling], axis=-1))[..., 0]
        is_lower = (gap < 0) | (ops.equal(gap, 0) & (index < partner))
        tan = ops.where(is_lower, -coupling, coupling) / nonzero(size, ops.equal(size, 0))

        def turn(b: Tensor) -> Tensor:
            return (b + tan * swap(b)) / ops.sqrt(1 + tan * tan)

        return rounds + 1, turn(transpose(turn(a))), turn(basis)

    start = native.full((), 0, a, "int32"), sym(congruence(transpose(basis), a)), basis
    _, a, basis = ops.while_loop(is_unfinished, rotate, start)
    values = diagonal(a)
    is_after = (transpose(values) > values) | (
        ops.equal(transpose(values), values) & (index[:, None] > index)
    )
    places = ops.sum(ops.cast(is_after, "int32"), axis=-1, keepdims=True)
    order = ops.cast(ops.equal(places, index), dtype_of(a))
    return matmul(values, order), matmul(basis, order)
