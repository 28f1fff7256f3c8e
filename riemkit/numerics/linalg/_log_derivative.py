"""The derivative of the logarithm of a rotation, which has one more derivative itself.

At `r = expm(a)`, along `r e`, it is `[a, e] / 2 + w e`. Here `w = (ad / 2) coth(ad / 2)`, for the
commutator `ad: e ↦ [a, e]`. That is the quotient of two averages of `exp(t ad)`: over the two ends
of the interval [−1/2, 1/2], and over the whole of it. The quotient rule differentiates it.
"""

from typing import NamedTuple, Self

import numpy as np

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._derivatives import no_derivative
from riemkit.numerics._matrix import congruence, identity, matmul, skew, transpose
from riemkit.numerics._scalar import nonzero, sinc
from riemkit.numerics.linalg._schur import RealSchur

_THIRD = "third derivative of the logarithm of a rotation in more than three dimensions"
# Gauss–Legendre nodes enough for float64, as no eigenvalue of the commutator exceeds 2π.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


def log_derivative(generator: Tensor, e: Tensor) -> Tensor:
    """The derivative of the logarithm at `r = expm(generator)` along `r e`, for a skew `e`.

    Its transpose is the same map for `−generator`. It is 0 in the directions in which the logarithm
    of a half turn is not unique.
    """
    return skew(matmul(generator, e)) + _even_part(e, generator)


def _over_sinc(numerator: Tensor, angle: Tensor) -> Tensor:
    """`numerator / sinc(angle / 2)`, and 0 at its pole."""
    divisor = sinc(angle / 2)
    singular = divisor < 4 * epsilon(dtype_of(angle))
    return ops.where(singular, 0 * angle, numerator / nonzero(divisor, singular))


def _even_value(e: Tensor, generator: Tensor) -> Tensor:
    schur = RealSchur.of(generator)
    weights = schur.weights(lambda angle: _over_sinc(ops.cos(angle / 2), angle))
    rotated = schur.commutator_function(weights, congruence(transpose(schur.basis), e))
    return skew(congruence(schur.basis, rotated))


class _Quotient(NamedTuple):
    """The terms of the quotient rule, in the Schur basis, with an axis for the times `t`.

    Along `d`, the derivative of `exp(t ad) z` is `t h [sinhc(t ad / 2) d, h z]`, where `h` is
    `exp(t ad / 2)`.
    """

    schur: RealSchur
    times: Tensor
    halfway: Tensor  # expm(t a / 2)
    moved: Tensor  # t h z, times the time's weight. `z` is `e` at the ends, and `−w e` within.

    @classmethod
    def of(cls, e: Tensor, result: Tensor, generator: Tensor) -> Self:
        schur = RealSchur(*(part[..., None, :, :] for part in RealSchur.of(generator)))
        times, ends, within = (
            constant(np.concatenate(column)[:, None, None] / 2, e)
            for column in [([-1, 1], _NODES), ([1, 1], 0 * _WEIGHTS), ([0, 0], _WEIGHTS)]
        )
        angles = times * schur.angles / 2
        halfway = identity(e) * ops.cos(angles) + schur.rotated * (times * sinc(angles) / 2)
        z = ends * _to_basis(schur, e) - within * _to_basis(schur, result)
        return cls(schur, times, halfway, times * congruence(halfway, z))

    def spread(self, d: Tensor) -> Tensor:
        """`sinhc(t ad / 2) d`."""
        weights = self.schur.weights(lambda angle: sinc(self.times * angle / 2))
        return self.schur.commutator_function(weights, d)

    def divide(self, d: Tensor) -> Tensor:
        """The inverse of the average of `exp(t ad)` over the interval."""
        weights = self.schur.weights(lambda angle: _over_sinc(ops.ones_like(angle), angle))
        return self.schur.commutator_function(weights, d)

    def total(self, terms: Tensor) -> Tensor:
        """The sum over the times, in the original basis."""
        return skew(ops.sum(congruence(self.schur.basis, terms), axis=-3))


def _to_basis(schur: RealSchur, e: Tensor) -> Tensor:
    return skew(congruence(transpose(schur.basis), e[..., None, :, :]))


def _even_jvp(d: Tensor, result: Tensor, e: Tensor, generator: Tensor) -> Tensor:
    rule = _Quotient.of(e, result, generator)
    brackets = 2 * skew(matmul(rule.spread(_to_basis(rule.schur, d)), rule.moved))
    change = rule.total(rule.divide(congruence(rule.halfway, brackets)))
    return no_derivative(change, generator, _THIRD)


def _even_vjp(g: Tensor, result: Tensor, e: Tensor, generator: Tensor) -> Tensor:
    rule = _Quotient.of(e, result, generator)
    g = congruence(transpose(rule.halfway), rule.divide(_to_basis(rule.schur, g)))
    gradient = rule.total(rule.spread(2 * skew(matmul(rule.moved, g))))
    return no_derivative(gradient, generator, _THIRD)


_even_part = native.with_derivative(_even_value, (_even_jvp, _even_vjp), linear=True)
