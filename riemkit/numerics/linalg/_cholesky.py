"""Cholesky factors, their inverses, and their differences."""

from typing import NamedTuple, Self

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._matrix import congruence, diagonal, identity, matmul, sym, transpose
from riemkit.numerics._memoize import memoized
from riemkit.numerics._norms import length


class CholeskyFactor(NamedTuple):
    """A positive definite matrix as `lower lowerᵀ`, with the inverse of `lower`.

    Any other matrix gives NaN. The derivatives, of every order, are the backend's own.
    """

    lower: Tensor
    inverse: Tensor

    @classmethod
    @memoized
    def of(cls, x: Tensor) -> Self:
        """The factor of the symmetric part of `x`."""
        lower = native.cholesky(sym(x))
        return cls(lower, native.invert_lower(lower))

    def whiten(self, a: Tensor) -> Tensor:
        """`inverse a inverseᵀ`, symmetrised: the congruence that takes the matrix to I."""
        return sym(congruence(self.inverse, a))

    def colour(self, a: Tensor) -> Tensor:
        """`lower a lowerᵀ`, symmetrised: the inverse of `whiten`."""
        return sym(congruence(self.lower, a))

    def derivative(self, u: Tensor) -> Tensor:
        """The derivative of `lower` along the change `u` of the matrix."""
        return matmul(self.lower, self.whiten(u) * (strictly_lower(u) + identity(u) / 2))

    def difference(self, other: Self, offset: Tensor) -> Tensor:
        """`other.lower − lower`, with the relative accuracy of the matrices' difference `offset`.

        For that difference `d`, `t` below is `other.inverse d`, which is lower triangular, plus
        `(inverse d)ᵀ`, which is upper triangular.
        """
        plain = other.lower - self.lower
        t = matmul(matmul(other.inverse, sym(offset)), transpose(self.inverse))
        share = diagonal(self.lower) / diagonal(self.lower + other.lower)
        precise = matmul(other.lower, t * (strictly_lower(t) + identity(t) * share))
        return straight_through(plain, ops.where(length(t, 2) < 1, precise, plain))


def strictly_lower(a: Tensor) -> Tensor:
    """A mask of the size of `a`, with ones below the diagonal and zeros elsewhere."""
    return constant(np.tri(a.shape[-1], k=-1), a)
