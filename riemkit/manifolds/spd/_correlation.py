"""The Euclidean–Cholesky geometry of correlation matrices."""

import dataclasses
import math
from typing import Self

import keras
import numpy as np

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import SLACK
from riemkit.manifolds.spd._base import clip_step, from_factor
from riemkit.manifolds.spd._flat import Chart, FlatSPD
from riemkit.manifolds.spd._saturation import project_to_cone, saturate
from riemkit.numerics._batches import append_zeros, prepend_zero
from riemkit.numerics._matrix import diagonal, identity, matmul, sym, transpose
from riemkit.numerics._norms import clip_length, dot, every, length, some
from riemkit.numerics._scalar import clamp, nonzero
from riemkit.numerics.linalg._cholesky import CholeskyFactor, strictly_lower
from riemkit.numerics.linalg._triangles import pack_lower, unpack_lower


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Correlation(FlatSPD):
    """Positive definite matrices with a unit diagonal, in the Euclidean–Cholesky metric.

    Divide each row of the Cholesky factor by its diagonal entry. The entries below the diagonal
    can then be any numbers, and the metric is the Euclidean one in them. So it is flat, singular
    matrices are infinitely far away, and it depends on the order of the variables. See Thanwerdas
    and Pennec, "Theoretically and computationally convenient geometries on full-rank correlation
    matrices" (2022). Tangents are symmetric matrices with zeros on the diagonal.

    Examples:
        >>> x = Correlation().projx([[4.0, 3.0], [3.0, 9.0]])
        >>> round(float(x[0, 1]), 4), round(float(Correlation().dist(x, ops.eye(2))), 4)
        (0.5, 0.5774)
    """

    _points_are = "symmetric positive definite matrices with ones on the diagonal"
    _uses_cholesky = True

    def projx(self, x: Tensor) -> Tensor:
        """The correlation matrix of the covariance `x`, made safely definite if it is not.

        A variable whose variance is not positive becomes uncorrelated with the others.
        """
        return _standardized(project_to_cone(_standardized(x)))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """The symmetric part of `u`, with zeros on the diagonal."""
        return _hollow(u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp`, of a step that is shortened if it would change the inverse factor by its size.

        Matrices that are singular but for rounding lie a short way out, and have nearly flat
        valleys. A solver that jumps into one stays there.
        """
        chart = _ScaledCholeskyChart(x)
        return chart.translate(chart.damped(chart.differential(clip_step(x, u))))

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic. It stays a few roundings away from singular matrices."""
        return self._exp(x, clip_step(x, u))

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The change of the scaled Cholesky factor below its diagonal, row by row."""
        return pack_lower(self._chart_at(x).differential(u)[..., 1:, :-1])

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The tangent that changes the scaled Cholesky factor by `c`, below its diagonal."""
        below = append_zeros(unpack_lower(c, x.shape[-1] - 1), 1, axis=-1)
        return self._chart_at(x).inverse_differential(prepend_zero(below, axis=-2))

    def _chart_at(self, x: Tensor) -> Chart:
        return _ScaledCholeskyChart(x)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.comb(shape[0], 2)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return _standardized(super()._from_noise(noise))

    def project_input(self, x: Tensor) -> Tensor:
        return self.projx(x)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return super()._contains(x, atol, rtol) & every(ops.abs(diagonal(x) - 1) <= atol + rtol)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return super()._is_far_off(x, rounding) | some(ops.abs(diagonal(x) - 1) > SLACK)


class _ScaledCholeskyChart:
    """The Cholesky factor, whose rows have the length 1, with each row divided by its pivot."""

    def __init__(self, x: Tensor) -> None:
        self.x, self.factor = x, CholeskyFactor.of(x)
        self.pivots = _pivots(self.factor.lower)
        self.scaled = self.factor.lower / self.pivots

    def value(self) -> Tensor:
        return self.scaled * strictly_lower(self.x)

    def differential(self, u: Tensor) -> Tensor:
        return self._times_pivots(self.factor.derivative(u)) / self.pivots

    isometry = differential

    def inverse_differential(self, w: Tensor) -> Tensor:
        return 2 * _hollow(matmul(self._on_spheres(w), transpose(self.factor.lower)))

    def pull_gradient(self, g: Tensor) -> Tensor:
        return 2 * self._on_spheres(matmul(_hollow(g), self.factor.lower)) * strictly_lower(g)

    def pull_change(self, g: Tensor, u: Tensor) -> Tensor:
        g, lower, change = 2 * _hollow(g), self.factor.lower, self.factor.derivative(u)
        w = matmul(g, lower)
        within = self._on_spheres(matmul(g, change) + w * (_pivots(change) / self.pivots))
        turning = self.pivots * (dot(w, change) * lower + dot(w, lower) * change)
        return (within - turning) * strictly_lower(g)

    def difference(self, other: Self) -> Tensor:
        change = self.factor.difference(other.factor, other.x - self.x)
        return self._times_pivots(change) / other.pivots

    def translate(self, w: Tensor) -> Tensor:
        w = _within_reach(w)
        before, after = length(self.scaled), length(self.scaled + w)
        growth = dot(w, 2 * self.scaled + w) / (before + after)
        near = self.factor.lower
        change = (w - growth * near) / after
        return _standardized(saturate(from_factor(near + change, change, near=near, x=self.x)))

    def damped(self, w: Tensor) -> Tensor:
        """`w`, cut to where the rows of `scaled⁻¹` change by 1, each relative to its length."""
        w, inverse = _within_reach(w), self.factor.inverse * transpose(self.pivots)
        change = matmul(matmul(inverse / length(inverse), w), inverse)
        return w / ops.sqrt(ops.maximum(dot(change, change, 2), 1.0))

    def _times_pivots(self, change: Tensor) -> Tensor:
        """For a change of the factor, that of `value()` times the new pivots."""
        return (change - self.scaled * _pivots(change)) * strictly_lower(change)

    def _on_spheres(self, w: Tensor) -> Tensor:
        """For a change of `value()`, that of the factor. The map is its own transpose."""
        return self.pivots * (w - dot(w, self.factor.lower) * self.factor.lower)


def _within_reach(w: Tensor) -> Tensor:
    """A change of the scaled factor, with each row cut to where its pivot would round to 0."""
    return clip_length(w, constant(1 / epsilon(dtype_of(w)), w))


def _hollow(a: Tensor) -> Tensor:
    return sym(a) * (1 - identity(a))


def _standardized(x: Tensor) -> Tensor:
    """`x` over its standard deviations: symmetric, within ±1, and exactly 1 on the diagonal."""
    variances, one = diagonal(x), constant(1, x)
    is_constant = variances < constant(np.finfo(dtype_of(x)).tiny, x)
    scales = ops.where(is_constant, 0 * one, 1 / ops.sqrt(nonzero(variances, is_constant)))
    ratios = clamp(x * (scales * transpose(scales)) * (1 - identity(x)), -one, one)
    return sym(ratios) + identity(x)


def _pivots(lower: Tensor) -> Tensor:
    """The diagonal, as a column."""
    return transpose(diagonal(lower))
