"""Functions of skew matrices and rotations by their invariant planes, in real arithmetic."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

from riemkit.backend import Tensor, native, ops
from riemkit.backend.dtypes import constant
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
from riemkit.numerics.linalg._fields import COMPLEX, REAL, Field
from riemkit.numerics.linalg._orthonormal import newton_schulz


class RealSchur(NamedTuple):
    """A constant skew matrix as `basis rotated basisᵀ`, where `rotated² = −diag(angles)²`.

    This is its real Schur form, but for a rotation among planes of equal angle. `angles` is a row.
    `complex_structure` turns each plane by a right angle, and so plays the part of i.
    """

    basis: Tensor
    rotated: Tensor
    angles: Tensor
    complex_structure: Tensor

    @classmethod
    def of(cls, generator: Tensor) -> Self:
        """The decomposition of a skew matrix, from the eigenvectors of its square."""
        generator = ops.stop_gradient(generator)
        basis = eigh(tmatmul(generator, generator))[1]
        rotated = skew(congruence(transpose(basis), generator))
        angles = transpose(length(rotated))
        larger = ops.maximum(angles, transpose(angles))
        return cls(basis, rotated, angles, rotated / nonzero(larger, ops.equal(larger, 0)))

    def function(self, even: Tensor, odd: Tensor) -> Tensor:
        """f of the matrix, where `f(iθ) = even + iθ odd` at the angles."""
        return congruence(self.basis, identity(even) * even + self.rotated * odd)

    def expm1(self, time: Tensor = 1.0) -> Tensor:
        """`expm(time · matrix) − I`, to its own relative accuracy."""
        angles = time * self.angles
        return self.function(-2 * ops.square(ops.sin(angles / 2)), time * sinc(angles))

    def weights(self, even: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """An even function at the differences and at the sums of the angles."""
        column = transpose(self.angles)
        return even(column - self.angles), even(column + self.angles)

    def commutator_function(self, weights: tuple[Tensor, Tensor], e: Tensor) -> Tensor:
        """An even function of the commutator `e ↦ [matrix, e]`, applied to `e`, in the basis.

        The function is given by its `weights`. The commutator's eigenvalues are i times the
        differences of the angles on the part of `e` that commutes with `complex_structure`, and i
        times their sums on the part that anticommutes.
        """
        differences, sums = weights
        return differences * e + self._anticommuting((sums - differences) * self._anticommuting(e))

    def _anticommuting(self, e: Tensor) -> Tensor:
        return (e + matmul(matmul(self.complex_structure, e), self.complex_structure)) / 2


def rotation_log(cos: Tensor, sin: Tensor, field: Field = REAL) -> Tensor:
    """A shortest generator of the rotation whose symmetric and skew parts are given.

    `θ / sin θ` blows up at a half turn. So the planes are split, at a gap among the cosines, into
    near and far ones. A far plane turns by π less a small angle, in the sense that the polar factor
    of `sin` gives; at an exact half turn, that factor picks one. The generator of a real form over
    `field` is one too.
    """
    return _real_log(cos, sin) if field is REAL else _complex_log(cos, sin)


def _log(field: Field, cos: Tensor, sin: Tensor) -> Tensor:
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
        if field is not REAL:
            far = congruence(basis, ops.where(both_far, q, ops.zeros_like(q)))
            q = congruence(transpose(basis), field.nearest_form(far))
        return ops.where(both_far, skew(q), identity(q))

    def turn_far_planes(rest: Tensor) -> Tensor:
        complex_structure = newton_schulz(on_far_planes(sin), on_far_planes)
        return ops.where(both_far, constant(math.pi, rest) * complex_structure - rest, rest)

    return skew(congruence(basis, native.cond(ops.any(is_far), turn_far_planes, rest)))


@native.nondifferentiable
def _real_log(cos: Tensor, sin: Tensor) -> Tensor:
    return _log(REAL, cos, sin)


@native.nondifferentiable
def _complex_log(cos: Tensor, sin: Tensor) -> Tensor:
    return _log(COMPLEX, cos, sin)


def _widest_gap(cosines: Tensor) -> Tensor:
    """A number in [−0.7, 0.7] that is as far as can be from an ascending row."""
    edge = constant(0.7, cosines)
    inner = ops.minimum(ops.maximum(cosines, -edge), edge)
    end = ops.zeros_like(inner[..., :1]) + edge
    lows, highs = ops.concatenate([-end, inner], axis=-1), ops.concatenate([inner, end], axis=-1)
    widest = highs - lows >= largest(highs - lows)
    return largest(ops.where(widest, (lows + highs) / 2, -edge))
