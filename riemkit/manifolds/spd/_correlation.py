"""Correlation matrices, as a product of hyperbolic spaces.

Each row of the Cholesky factor has the length 1 and a positive last entry, its height. It lies on
a hemisphere, which is a hyperbolic subspace of the upper half space with that height. The formulas
are those of the half space. They hold a tangent as `w`: the change of each row over its height.
"""

import dataclasses
import math

import keras
import numpy as np

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import SLACK, MeanSolver
from riemkit.manifolds._mixins import Linear
from riemkit.manifolds.spd._base import SPD, clip_step, from_factor
from riemkit.manifolds.spd._saturation import project_to_cone, saturate
from riemkit.numerics._matrix import diagonal, identity, matmul, sym, transpose
from riemkit.numerics._norms import clip_length, dot, every, length, some
from riemkit.numerics._scalar import asinhc_sqrt, clamp, nonzero, sinhc_sqrt
from riemkit.numerics.linalg._cholesky import CholeskyFactor, strictly_lower
from riemkit.numerics.linalg._triangles import pack_lower, unpack_lower


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Correlation(SPD):
    """Positive definite matrices with a unit diagonal, in the poly-hyperbolic-Cholesky metric.

    That is `Σᵢ |dlᵢ|² / lᵢᵢ²`, over the rows of the Cholesky factor `l`: a product of hyperbolic
    spaces of curvature −1. Singular matrices are infinitely far away, and for `n = 2` the distance
    is that of Fisher's `atanh(r)`. For a larger `n` it depends on the order of the variables. See
    Thanwerdas and Pennec, "Theoretically and computationally convenient geometries on full-rank
    correlation matrices" (2022). Tangents are symmetric, with zeros on the diagonal.

    Examples:
        >>> x = Correlation().projx([[4.0, 3.0], [3.0, 9.0]])
        >>> round(float(x[0, 1]), 4), round(float(Correlation().dist(x, ops.eye(2))), 4)
        (0.5, 0.5493)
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

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """The tangent `r` with `inner(x, r, v) == sum(g * v)` for every tangent `v`."""
        lower = CholeskyFactor.of(x).lower
        slopes = 2 * matmul(_hollow(g), lower) * (1 - transpose(strictly_lower(x)))
        return _from_rows(x, _heights(lower) * (slopes - dot(slopes, lower) * lower))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """The same as `exp`."""
        return self.exp(x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """The same as `ptransp`."""
        return self.ptransp(x, y, v)

    def exp(self, x: Tensor, u: Tensor) -> Tensor:
        """The end of the geodesic. It stops where the matrix is a few roundings from singular."""
        return _standardized(saturate(self._exp(x, _hollow(clip_step(x, u)))))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """The tangent that `exp` takes from `x` to `y`."""
        chord, start, end = _chord(x, y)
        sinh2 = dot(chord, chord) / 4
        w = chord * ops.sqrt(start / end) + 2 * sinh2 * identity(x)
        return _from_rows(x, w * asinhc_sqrt(sinh2) / ops.sqrt(1 + sinh2))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Reflect each row in the horizontal plane, and then along the line to its mirror image."""
        start, end = CholeskyFactor.of(x).lower, CholeskyFactor.of(y).lower
        mirror = 1 - 2 * identity(x)
        w, axis = mirror * _to_rows(x, _hollow(v)), end - mirror * start
        return _from_rows(y, w - 2 * dot(axis, w) / dot(axis, axis) * axis)

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The 2-norm over the rows of `2 asinh(|lᵢ − mᵢ| / (2 √(lᵢᵢ mᵢᵢ)))`, for factors l, m."""
        return self._per_point(length(_arcs(x, y), 2), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        arcs = _arcs(x, y)
        return self._per_point(dot(arcs, arcs, 2), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The change of each row of the factor over its height, turned with the row to the pole."""
        lower, w = CholeskyFactor.of(x).lower, _to_rows(x, _hollow(u))
        return pack_lower((w - lower * _heights(w) / (1 + _heights(lower)))[..., 1:, :-1])

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """The inverse of `to_coordinates`. At the identity, `c` is the strictly lower triangle."""
        lower, w = CholeskyFactor.of(x).lower, unpack_lower(c, x.shape[-1] - 1)
        w = ops.pad(w, [(0, 0)] * (len(w.shape) - 2) + [(1, 0), (0, 1)])
        return _from_rows(x, w - (lower + identity(x)) * dot(lower, w) / (1 + _heights(lower)))

    def _metric_factor(self, x: Tensor) -> Linear:
        return lambda u: _to_rows(x, u)

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        lower, longest = CholeskyFactor.of(x).lower, -2 * math.log(epsilon(dtype_of(x)))
        w = clip_length(_to_rows(x, u), constant(longest, x))  # From edge to edge is half of it.
        across, up = w * strictly_lower(x), _heights(w)
        length2 = dot(w, w)
        sinhc = sinhc_sqrt(length2)
        growth = sinhc * up - length2 * ops.square(sinhc_sqrt(length2 / 4)) / 2
        # A height is divided by cosh |w| − sinhc |w| · up, which cancels for a long step up.
        is_short = up < 0.5
        size = ops.sqrt(nonzero(length2, is_short))
        steep = ops.exp(-size) + sinhc * dot(across, across) / nonzero(size + up, is_short)
        unit = _heights(lower) / ops.where(is_short, 1 - growth, steep)
        change = unit * (sinhc * across + growth * identity(x))
        return from_factor(lower + change, change, near=lower, x=x)

    def _point_dim(self, shape: tuple[int, ...]) -> int:
        return math.comb(shape[0], 2)

    def _from_noise(self, noise: Tensor) -> Tensor:
        return _standardized(super()._from_noise(noise))

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        return solve(self, points, weights)

    def project_input(self, x: Tensor) -> Tensor:
        return self.projx(x)

    def _contains(self, x: Tensor, atol: float, rtol: float) -> Tensor:
        return super()._contains(x, atol, rtol) & every(ops.abs(diagonal(x) - 1) <= atol + rtol)

    def _is_far_off(self, x: Tensor, rounding: float) -> Tensor:
        return super()._is_far_off(x, rounding) | some(ops.abs(diagonal(x) - 1) > SLACK)


def _hollow(a: Tensor) -> Tensor:
    return sym(a) * (1 - identity(a))


def _standardized(x: Tensor) -> Tensor:
    """`x` over its standard deviations: symmetric, within ±1, and exactly 1 on the diagonal."""
    variances, one = diagonal(x), constant(1, x)
    is_constant = variances < constant(np.finfo(dtype_of(x)).tiny, x)
    scales = ops.where(is_constant, 0 * one, 1 / ops.sqrt(nonzero(variances, is_constant)))
    ratios = clamp(x * (scales * transpose(scales)) * (1 - identity(x)), -one, one)
    return sym(ratios) + identity(x)


def _heights(rows: Tensor) -> Tensor:
    """The diagonal, as a column."""
    return dot(rows, identity(rows))


def _to_rows(x: Tensor, u: Tensor) -> Tensor:
    factor = CholeskyFactor.of(x)
    return factor.derivative(u) / _heights(factor.lower)


def _from_rows(x: Tensor, w: Tensor) -> Tensor:
    lower = CholeskyFactor.of(x).lower
    return 2 * _hollow(matmul(_heights(lower) * w, transpose(lower)))


def _chord(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rows of the length `2 sinh(d / 2)`, for their distances `d`; the heights at `x` and `y`."""
    start, end = CholeskyFactor.of(x), CholeskyFactor.of(y)
    heights = _heights(start.lower), _heights(end.lower)
    return start.difference(end, y - x) / ops.sqrt(heights[0] * heights[1]), *heights


def _arcs(x: Tensor, y: Tensor) -> Tensor:
    """Rows whose lengths are their distances."""
    chord = _chord(x, y)[0]
    return chord * asinhc_sqrt(dot(chord, chord) / 4)
