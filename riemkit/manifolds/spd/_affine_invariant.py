"""The affine-invariant geometry of positive definite matrices."""

import dataclasses
import math

import keras

from riemkit.backend import Tensor, ops
from riemkit.backend.dtypes import constant, dtype_of, epsilon
from riemkit.manifolds._manifold import MeanSolver
from riemkit.manifolds._mixins import BOUND, Linear
from riemkit.manifolds.spd._base import SPD, clip_step, from_factor
from riemkit.manifolds.spd._saturation import saturate
from riemkit.manifolds.spd.in_numpy._means import affine_invariant_mean
from riemkit.manifolds.spd.in_numpy._route import NumpyRoute
from riemkit.manifolds.spd.in_numpy._tables import affine_invariant_table
from riemkit.numerics._batches import weighted_sum
from riemkit.numerics._derivatives import straight_through
from riemkit.numerics._divided_differences import log_divided_difference
from riemkit.numerics._matrix import congruence, identity, matmul, sym, transpose
from riemkit.numerics._norms import clip_length, dot, length
from riemkit.numerics._scalar import tanhc_sqrt
from riemkit.numerics.linalg._cholesky import CholeskyFactor
from riemkit.numerics.linalg._eigen import Spectrum
from riemkit.numerics.linalg._orthonormal import polar_factor
from riemkit.numerics.linalg._spectral import (
    definite_spectrum,
    expm,
    inverse_sqrtm,
    logm,
    raise_nonpositive,
    root_spectrum,
    sqrtm,
)
from riemkit.numerics.linalg._triangles import pack_symmetric, unpack_symmetric

LONGEST_STEP = 8  # Up to here, the retraction's polynomial rises with the step.


@keras.saving.register_keras_serializable(package="riemkit")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SPDAffineInvariant(SPD):
    """Positive definite matrices with the metric `tr(x⁻¹ u x⁻¹ v)`, which no `a x aᵀ` changes.

    See Pennec, Fillard and Ayache, "A Riemannian framework for tensor computing" (2006). Two points
    are compared by the quotient of their Cholesky factors, not by `x⁻¹y`, whose condition number
    is the square of that quotient's.

    Examples:
        >>> mean = SPDAffineInvariant().pairmean([[9.0, 0.0], [0.0, 1.0]], ops.eye(2))
        >>> round(float(mean[0, 0]), 4)
        3.0
    """

    _uses_cholesky = True
    _numpy_route = NumpyRoute(affine_invariant_mean, affine_invariant_table)

    def egrad2rgrad(self, x: Tensor, g: Tensor) -> Tensor:
        """`x g x`, for the symmetric part of `g`."""
        return sym(congruence(x, g))

    def ehess2rhess(self, x: Tensor, egrad: Tensor, ehess: Tensor, u: Tensor) -> Tensor:
        """`x sym(ehess) x + sym(u sym(egrad) x)`."""
        return sym(matmul(matmul(x, ehess) + matmul(u, sym(egrad)), x))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """`exp` with (I + w/8 + w²/128)⁸ for the exponential of the whitened step, cut at 8.

        The usual I + w + w²/2 grows again beyond w = −1, so that a long step would climb.
        """
        start = CholeskyFactor.of(x)
        w = clip_length(start.whiten(clip_step(x, u)), constant(LONGEST_STEP, x), 2)
        return retract_whitened(x, start, w)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Keep the whitened `v`: parallel transport without its rotation."""
        return CholeskyFactor.of(y).colour(CholeskyFactor.of(x).whiten(v))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """`√x logm(√x⁻¹ y √x⁻¹) √x`."""
        start = CholeskyFactor.of(x)
        return start.colour(_whitened_log(start, CholeskyFactor.of(y), y - x))

    def ptransp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """`e v eᵀ`, where `e = √(y x⁻¹)`."""
        start, end = CholeskyFactor.of(x), CholeskyFactor.of(y)
        rotation = polar_factor(matmul(start.inverse, end.lower))
        return end.colour(congruence(transpose(rotation), start.whiten(v)))

    def pairmean(self, x: Tensor, y: Tensor) -> Tensor:
        """The geometric mean, `√x √(√x⁻¹ y √x⁻¹) √x`."""
        start = CholeskyFactor.of(x)
        root = sqrtm(_polar_spectrum(matmul(start.inverse, CholeskyFactor.of(y).lower)))
        new = matmul(start.lower, root)
        return saturate(from_factor(new, new - start.lower, near=start.lower, x=x))

    def dist(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The 2-norm of the logarithms of the eigenvalues of `x⁻¹y`."""
        w = _whitened_log(CholeskyFactor.of(x), CholeskyFactor.of(y), y - x)
        return self._per_point(length(w, 2), keepdims)

    def dist2(self, x: Tensor, y: Tensor, keepdims: bool = False) -> Tensor:
        """The square of `dist`, which is smooth at `x == y`."""
        w = _whitened_log(CholeskyFactor.of(x), CholeskyFactor.of(y), y - x)
        return self._per_point(dot(w, w, 2), keepdims)

    def to_coordinates(self, x: Tensor, u: Tensor) -> Tensor:
        """The lower triangle of `l⁻¹ u l⁻ᵀ`, times √2 off the diagonal, where `x = l lᵀ`."""
        return pack_symmetric(CholeskyFactor.of(x).whiten(u))

    def from_coordinates(self, x: Tensor, c: Tensor) -> Tensor:
        """`l s lᵀ`, for the symmetric matrix `s` of `c` and the Cholesky factor `l` of `x`."""
        return CholeskyFactor.of(x).colour(unpack_symmetric(c, x.shape[-1]))

    def _metric_factor(self, x: Tensor) -> Linear:
        return CholeskyFactor.of(x).whiten

    def _mean(self, points: Tensor, weights: Tensor, solve: MeanSolver) -> Tensor:
        """Factors of the points come out as their geometric mean, so the search sees one scale."""
        sizes = ops.stop_gradient(length(points, 2))
        unit = ops.stop_gradient(weighted_sum(weights, sizes))
        ratios = ops.maximum(sizes / unit, constant(BOUND[dtype_of(points)] ** -2, points))
        factor = ops.exp(weighted_sum(weights, ops.log(ratios)))
        return unit * factor * solve(self, points / (unit * ratios), weights)

    def _mean_hessian(self, mean: Tensor, points: Tensor, weights: Tensor) -> Linear:
        """In its own eigenbasis a point adds θ coth θ, where 2θ is a gap of log-eigenvalues."""
        start = CholeskyFactor.of(mean)
        whitened = definite_spectrum(start.whiten(points))
        logs = ops.log(whitened.values)
        curvature = 1 / tanhc_sqrt(ops.square(logs - transpose(logs)) / 4)

        def hessian(u: Tensor) -> Tensor:
            terms = whitened.from_eigenbasis(curvature * whitened.to_eigenbasis(start.whiten(u)))
            return start.colour(weighted_sum(weights, terms))

        return hessian

    def recenter(self, x: Tensor, old: Tensor, new: Tensor, scale: Tensor | None) -> Tensor:
        """`√new (√old⁻¹ x √old⁻¹)^scale √new`: parallel transport by way of the identity."""
        x = congruence(inverse_sqrtm(definite_spectrum(old)), x)
        if scale is not None:
            x = expm(Spectrum.of(scale * logm(definite_spectrum(x))))
        return sym(congruence(sqrtm(Spectrum.of(new)), x))

    def _exp(self, x: Tensor, u: Tensor) -> Tensor:
        start = CholeskyFactor.of(x)
        half = Spectrum.of(start.whiten(u) / 2)
        limit = constant(math.log(BOUND[dtype_of(x)]), x)
        half = half._replace(values=ops.minimum(half.values, limit))
        new = matmul(start.lower, expm(half))
        excess = half.from_eigenbasis(identity(x) * ops.expm1(half.values))
        change = straight_through(new - start.lower, matmul(start.lower, excess))
        return from_factor(new, change, near=start.lower, x=x)


def retract_whitened(x: Tensor, start: CholeskyFactor, w: Tensor) -> Tensor:
    """`retr` from `x`, which `start` factorises, for a whitened step of at most `LONGEST_STEP`."""
    w = w / 8
    excess = w + matmul(w, w) / 2  # The power less I, beside which a short step would round.
    for _ in range(2):
        excess = 2 * excess + matmul(excess, excess)
    change = matmul(start.lower, excess)
    return saturate(from_factor(start.lower + change, change, near=start.lower, x=x), start=x)


def _whitened_log(start: CholeskyFactor, end: CholeskyFactor, offset: Tensor) -> Tensor:
    """`logm(m)` for `m = start.whiten(y)`, where `end` factorises `y` and `offset = y − x`.

    Near I it is computed as `(m − I) · log(m) / (m − I)`, which keeps its relative accuracy.
    """
    root = _polar_spectrum(matmul(start.inverse, end.lower))
    plain, excess = 2 * logm(root), start.whiten(offset)
    ratios = log_divided_difference(ops.square(root.values), ops.ones_like(root.values))
    precise = sym(matmul(excess, root.from_eigenbasis(identity(ratios) * ratios)))
    return straight_through(plain, ops.where(length(excess, 2) < 0.5, precise, plain))


def _polar_spectrum(b: Tensor) -> Spectrum:
    """The spectrum of `√(b bᵀ)`, from the polar decomposition of `b`."""
    aligned = matmul(b, transpose(polar_factor(ops.stop_gradient(b))))
    root = raise_nonpositive(Spectrum.of(aligned), epsilon(dtype_of(b)))
    rotated = congruence(transpose(root.basis), aligned)
    # Exactly diagonal, as rounding off the diagonal would swamp the smallest eigenvalues.
    rotated = straight_through(rotated, identity(b) * root.values)
    return root_spectrum(root.values, root.basis, matmul(rotated, transpose(rotated)))
