"""Rotations and their generators, by the planes in which they turn, in real arithmetic."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from keras import ops

from riemkit.backend import Tensor, native
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.numerics._matrix import (
    congruence,
    identity,
    matmul,
    skew,
    tmatmul,
    transpose,
)
from riemkit.numerics._norms import largest, length
from riemkit.numerics._scalar import nonzero, sinc
from riemkit.numerics.linalg._eigen import eigh
from riemkit.numerics.linalg._orthonormal import newton_schulz


class RealSchur(NamedTuple):
    """A constant skew matrix as `basis inside basisᵀ`, where `inside² = −diag(angles)²`.

    `angles` is a row. `quarter` turns each plane by a right angle, and so plays the part of i.
    """

    basis: Tensor
    inside: Tensor
    angles: Tensor
    quarter: Tensor

    @classmethod
    def of(cls, generator: Tensor) -> Self:
        generator = ops.stop_gradient(generator)
        basis = eigh(tmatmul(generator, generator))[1]
        inside = skew(congruence(transpose(basis), generator))
        angles = transpose(length(inside))
        larger = ops.maximum(angles, transpose(angles))
        return cls(basis, inside, angles, inside / nonzero(larger, ops.equal(larger, 0)))

    def function(self, even: Tensor, odd: Tensor) -> Tensor:
        """f of the matrix, where `f(iθ) = even + iθ odd` at the angles."""
        return congruence(self.basis, identity(even) * even + self.inside * odd)

    def expm1(self, time: Tensor = 1.0) -> Tensor:
        """`expm(time · matrix) − I`, to its own relative accuracy."""
        angles = time * self.angles
        return self.function(-2 * ops.square(ops.sin(angles / 2)), time * sinc(angles))

    def weights(self, even: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """An even function at the differences and the sums of the angles, for `weigh`."""
        column = transpose(self.angles)
        return even(column - self.angles), even(column + self.angles)

    def weigh(self, weights: tuple[Tensor, Tensor], e: Tensor) -> Tensor:
        """An even function of the commutator `e ↦ [matrix, e]`, applied to `e`, in the basis.

        The commutator's eigenvalues are i times the differences of angles on the part of `e` that
        commutes with `quarter`, and i times their sums on the rest.
        """
        differences, sums = weights
        return differences * e + self._rest((sums - differences) * self._rest(e))

    def _rest(self, e: Tensor) -> Tensor:
        return (e + matmul(matmul(self.quarter, e), self.quarter)) / 2


@native.nondifferentiable
def rotation_log(cos: Tensor, sin: Tensor) -> Tensor:
    """A shortest generator of the rotation whose symmetric and skew parts are given.

    `θ / sin θ` blows up at a half turn. So the planes are split, at a gap among the cosines, into
    near and far ones. A far plane turns by π less a small angle, in the sense that the polar factor
    of `sin` gives; at an exact half turn, that factor picks one.
    """
    values, basis = eigh(cos)
    is_far = values < _widest_gap(values)
    both_far = is_far & transpose(is_far)
    sin = skew(congruence(transpose(basis), sin))
    sin = ops.where(ops.equal(is_far, transpose(is_far)), sin, ops.zeros_like(sin))
    sines = transpose(length(sin))
    still = ops.equal(sines, 0)
    angles = ops.arctan2(sines, ops.where(is_far, -values, values))
    rest = sin * nonzero(angles / nonzero(sines, still), still)

    def on_far_planes(q: Tensor) -> Tensor:
        return ops.where(both_far, skew(q), identity(q))

    def turn_far_planes(rest: Tensor) -> Tensor:
        quarter = newton_schulz(on_far_planes(sin), on_far_planes)
        return ops.where(both_far, constant(math.pi, rest) * quarter - rest, rest)

    return skew(congruence(basis, native.cond(ops.any(is_far), turn_far_planes, rest)))


def log_derivative(generator: Tensor, e: Tensor) -> Tensor:
    """The change of the generator when its rotation `r` changes by `r e`, for a small skew `e`.

    It is 0 in the directions in which a half turn has many generators.
    """
    generator, planes = ops.stop_gradient(generator), RealSchur.of(generator)

    def half_cotangent(angle: Tensor) -> Tensor:
        divisor = sinc(angle / 2)
        singular = divisor < 4 * epsilon(dtype_of(angle))
        return ops.where(singular, 0 * angle, ops.cos(angle / 2) / nonzero(divisor, singular))

    inside = planes.weigh(planes.weights(half_cotangent), congruence(transpose(planes.basis), e))
    return skew(matmul(generator, e) + congruence(planes.basis, inside))


def _widest_gap(cosines: Tensor) -> Tensor:
    """A number in [−0.7, 0.7] that is as far as can be from an ascending row."""
    edge = constant(0.7, cosines)
    inner = ops.minimum(ops.maximum(cosines, -edge), edge)
    end = ops.zeros_like(inner[..., :1]) + edge
    lows, highs = ops.concatenate([-end, inner], axis=-1), ops.concatenate([inner, end], axis=-1)
    widest = highs - lows >= largest(highs - lows)
    return largest(ops.where(widest, (lows + highs) / 2, -edge))
